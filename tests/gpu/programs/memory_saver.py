"""Pauses and resumes with torch_memory_saver. The argument is its `hook_mode`.

TORCH_POOL chooses the allocator.
"""

import os
import sys

import torch
from torch_memory_saver import torch_memory_saver as saver

import torch_pool  # noqa: F401 - importing it acts on TORCH_POOL.

SIZE = 512 << 20
saver.hook_mode = sys.argv[1]


def filled(value):
    return torch.full((SIZE,), value, dtype=torch.uint8, device="cuda")


def pause_and_resume(tag):
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    saver.pause(tag)
    assert torch.cuda.mem_get_info()[0] - free > 0.9 * SIZE, f"pausing {tag} freed too little"
    assert outside.min().item() == filled(1).max().item() == 1
    saver.resume(tag)


outside = filled(1)
filled(0)  # This leaves idle memory, which the saver's regions must not be given.
with saver.region("weights", enable_cpu_backup=True):
    weights = filled(2)
pause_and_resume("weights")
assert weights.min().item() == weights.max().item() == 2

if sys.argv[1] == "preload":  # Its other mode cannot pause graphs.
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, tag="graph"):
        output = weights + 1
    pause_and_resume("graph")
    graph.replay()
    assert output.min().item() == output.max().item() == 3

print(torch.cuda.get_allocator_backend(), flush=True)
os._exit(0)  # In its torch mode, the saver ends the process if memory is freed outside a region.
