"""A failed capture leaves PyTorch's random generator unusable, so it gets a process of its own."""

import pytest
import torch

import torch_pool

torch_pool.enable()
source = torch.ones(1 << 20, device="cuda")
failed = torch.cuda.CUDAGraph()
with torch.cuda.stream(torch.cuda.Stream()):
    failed.capture_begin()
    with pytest.raises(RuntimeError, match="capturing"):
        (source + 1).sum().item()
    with pytest.raises(RuntimeError, match="capture"):
        failed.capture_end()

held = torch.cuda.memory_reserved()
torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() <= held

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = source * 3
graph.replay()
assert output.eq(3).all()
print("recovered")
