import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import capped, gibibytes, mebibytes
from support import GIB, MIB


@pytest.fixture
def user(user_library):
    return torch.cuda.memory.CUDAPluggableAllocator(user_library, "user_malloc", "user_free")


def allocated_in(pool):
    return sum(segment["allocated_size"] for segment in pool.snapshot())


def test_pools_nest_and_route_one_thread():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer), ThreadPoolExecutor(1) as other:
        assert (outer.use_count(), inner.use_count()) == (2, 1)
        with torch.cuda.use_mem_pool(inner):
            _kept = [mebibytes(8)]
        _kept += [mebibytes(16), other.submit(mebibytes, 32).result()]
    assert (allocated_in(outer), allocated_in(inner)) == (16 * MIB, 8 * MIB)


def test_a_pool_keeps_its_memory_until_it_is_deleted():
    held = torch.cuda.memory_reserved()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        gibibytes(1)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == held + GIB
    del pool
    assert torch.cuda.memory_reserved() == held


def test_a_users_allocator_is_honoured(user, user_library):
    library = ctypes.CDLL(user_library)
    segments = ctypes.c_int.in_dll(library, "segments")
    pool = torch.cuda.MemPool(user.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = gibibytes(1)
        assert tensor.data_ptr() == ctypes.c_void_p.in_dll(library, "latest").value
        with pytest.raises(torch.OutOfMemoryError):
            gibibytes(4096)
    assert [segment["address"] for segment in pool.snapshot()] == [tensor.data_ptr()]
    del pool
    assert tensor.fill_(1)[-1].item() == 1
    assert segments.value == 1
    del tensor
    torch.cuda.empty_cache()
    assert segments.value == 0


def test_no_split_gives_each_tensor_a_segment(user):
    pool = torch.cuda.MemPool(user.allocator(), no_split=True)
    with torch.cuda.use_mem_pool(pool):
        _kept = [mebibytes(4), mebibytes(4)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1, 1]


def test_use_on_oom_lends_free_blocks():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with capped(2 * GIB):
        with torch.cuda.use_mem_pool(pool):
            gibibytes(1.5)
        _borrowed = gibibytes(1)
    assert allocated_in(pool) == GIB


def test_a_graph_captures_into_a_users_pool(user):
    pool, graph = torch.cuda.MemPool(user.allocator()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        output = mebibytes(32, 7)
    graph.replay()
    assert output.eq(7).all()
    assert allocated_in(pool) >= 32 * MIB
    del graph


def test_frees_inside_a_pools_scope_are_not_put_off():
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    held = torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        for _ in range(40):
            mebibytes(128).record_stream(side)
            torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() - held < 512 * MIB
