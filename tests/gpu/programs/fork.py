"""Forked children drop inherited CUDA and pinned tensors."""

import os

import torch

import torch_pool

torch_pool.enable()
pinned = torch.ones(16 << 20).pin_memory()
tensors = [pinned, pinned.cuda(non_blocking=True)]
tensors[1].record_stream(torch.cuda.Stream())
del pinned

if (child := os.fork()) == 0:
    tensors.clear()
    os._exit(0)
status = os.waitpid(child, 0)[1]

loader = torch.utils.data.DataLoader(
    range(4),
    num_workers=2,
    pin_memory=True,
    multiprocessing_context="fork",
    worker_init_fn=lambda _: tensors.clear(),
)
print(status, sum(batch.item() for batch in loader), tensors[1].sum().item() == 16 << 20)
