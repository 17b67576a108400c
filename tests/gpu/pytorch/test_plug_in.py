"""The pair of C functions, each time in a process of its own."""

import pytest
from support import python

START = """
import pytest, torch, torch_pool
allocator = torch.cuda.memory.CUDAPluggableAllocator(
    torch_pool.library_path(), "torch_pool_malloc", "torch_pool_free"
)
used = lambda: torch_pool.guard(0).stats().used_bytes >> 20
"""


def test_it_serves_as_the_current_allocator():
    code = """
torch.cuda.memory.change_current_allocator(allocator)
layer = torch.nn.Linear(2048, 2048, device="cuda")
layer(torch.ones(8, 2048, device="cuda")).sum().backward()
assert layer.weight.grad.min() == 8
before, ones = used(), torch.ones(1 << 26, device="cuda")
assert used() == before + 256
torch_pool.guard(0).budget = "512MiB"
with pytest.raises(torch.OutOfMemoryError, match="allowed by the budget"):
    ones + 1
del ones
assert torch.empty(0, device="cuda").sum() == 0 and used() == before
"""
    python(START + code)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_it_serves_a_mem_pool(is_enabled):
    code = f"""
if {is_enabled}:
    torch_pool.enable()
pool = torch.cuda.MemPool(allocator.allocator())
with torch.cuda.use_mem_pool(pool):
    ones = torch.ones(1 << 26, device="cuda")
assert (ones.min(), used(), len(pool.snapshot())) == (1, 256, 1)
if not {is_enabled}:
    with pytest.raises(RuntimeError, match="while memory from torch_pool_malloc is in use"):
        torch_pool.enable()
del ones, pool
torch.cuda.empty_cache()
assert used() == 0
"""
    python(START + code)
