"""Training survives one oversized batch through a hook, and saves when another is too much.

python examples/survive_oom.py CHECKPOINT
"""

import sys

import torch
from torch import nn

import torch_pool

torch_pool.enable(budget="4GiB", on_oom="checkpoint_and_fail")
guard = torch_pool.guard()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

# Something that the job can do without, such as prefetched batches or cached features.
cache = [torch.zeros(256 << 20, dtype=torch.uint8, device="cuda") for _ in range(10)]
guard.add_hook(cache.clear, name="feature cache", estimated_bytes="2.5GiB")

step = 0


def save() -> None:
    torch.save({"step": step, "model": model.state_dict()}, sys.argv[1])
    print(f"saved before step {step}")


try:
    with guard.protect(save):
        for step, rows in enumerate([4096, 4096, 32_768, 4096, 150_000]):
            with torch_pool.track(f"step {step}") as tracked:
                model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            print(tracked, f"with {len(cache)} tensors cached")
except torch.OutOfMemoryError as error:
    print(error)
