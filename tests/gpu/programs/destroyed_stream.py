"""Tensors outlive the streams that they were made on. The argument names the pool's state."""

import sys
import warnings

import torch
from other_library import temporary_stream

import torch_pool

MIB = 1 << 20
STATE = sys.argv[1]

torch_pool.enable(**{"budget": "64MiB", "spill": "1GiB"} if STATE == "spilling" else {})
warnings.filterwarnings("ignore", "torch_pool ran out")


def filled(size, value):
    return torch.empty(size, dtype=torch.uint8, device="cuda").fill_(value)


assert filled(MIB, 1).eq(1).all()  # Loading kernels needs free memory.
sizes = {"roomy": MIB, "spilling": 56 * MIB, "full": torch.cuda.mem_get_info()[0] - 900 * MIB}
ballast = torch.empty(sizes[STATE], dtype=torch.uint8, device="cuda")
for value in range(12):
    with temporary_stream() as stream, torch.cuda.stream(stream):
        tensor = filled(16 * MIB, value)
    assert tensor[-1].item() == value
    del tensor
    # Another stream now wants the memory that the destroyed one used last.
    assert filled((17 + value) * MIB, value)[-1].item() == value
spilled = torch_pool.stats().peak_spilled_bytes > 0
del ballast
torch.cuda.empty_cache()
print(spilled, torch.cuda.memory_reserved())
