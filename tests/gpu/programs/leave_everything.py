"""Exits with tensors, a graph, pools, a pending free and a history all alive."""

import sys

import torch

import torch_pool

torch_pool.enable()
torch.cuda.memory._record_memory_history(stacks="python")
allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "user_malloc", "user_free")
pools = [torch.cuda.MemPool(allocator.allocator()), torch.cuda.MemPool()]
tensors = [torch.ones(256 << 20, device="cuda"), torch.ones(100).pin_memory()]
for pool in pools:
    with torch.cuda.use_mem_pool(pool):
        tensors.append(torch.ones(1 << 20, device="cuda"))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    tensors.append(tensors[0] * 2)
graph.replay()
tensors[0].record_stream(torch.cuda.Stream())
torch.ones(1 << 20, device="cuda").record_stream(torch.cuda.Stream())
