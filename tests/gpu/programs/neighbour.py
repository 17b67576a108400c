"""Another user of the GPU. For each line of input, it takes all but that many bytes, if it can."""

import sys

import torch

taken = []
torch.cuda.mem_get_info()
print("ready", flush=True)
for line in sys.stdin:
    while (size := torch.cuda.mem_get_info()[0] - int(line)) >= 2 << 20:
        try:
            taken.append(torch.empty(size >> 21 << 21, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            break
    print(sum(tensor.nbytes for tensor in taken), flush=True)
