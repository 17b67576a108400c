"""Captures a one-rank all-reduce, churns the main pool, and replays."""

import torch
import torch.distributed as dist

import torch_pool

torch_pool.enable()
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
source = torch.ones(64 << 20, device="cuda")
dist.all_reduce(source)
torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = source * 2
    dist.all_reduce(output)
pieces = [torch.zeros(128 << 20, device="cuda") for _ in range(16)][::2]
pieces.append(torch.zeros(1 << 30, device="cuda"))
graph.replay()
print(output.eq(2).all().item(), torch_pool.stats().pages_moved > 0)
del graph
dist.destroy_process_group()
