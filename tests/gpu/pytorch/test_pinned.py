import os

import pytest
import torch
from gpu_support import keep_busy
from support import MIB

import torch_pool


def pinned(size, value=None):
    tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return tensor if value is None else tensor.fill_(value)


def held():
    return torch.cuda.host_memory_stats()["allocated_bytes.current"]


@pytest.fixture(autouse=True)
def before():
    torch._C._host_emptyCache()
    return held()


def test_tensors_take_their_own_size_and_the_statistics_follow(before):
    torch.cuda.reset_accumulated_host_memory_stats()
    tensors = [pinned(130 * MIB) for _ in range(4)]
    assert all(tensor.is_pinned() for tensor in tensors)
    assert (held() - before, pinned(0).numel()) == (520 * MIB, 0)
    tensors.clear()
    stats = torch.cuda.host_memory_stats()
    assert (stats["active_bytes.freed"], stats["num_host_alloc"]) == (520 * MIB, 4)
    assert stats["host_alloc_time.total"] > 0
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    assert held() == before == torch.cuda.host_memory_stats()["allocated_bytes.peak"]


def test_the_setting_changes_with_tensors_alive(before):
    tensors = [pinned(3 * MIB, 1)]
    torch_pool.enable(pinned=False)
    tensors.append(pinned(3 * MIB, 2))
    assert held() - before == 7 * MIB
    assert [tensor.cuda(non_blocking=True)[-1].item() for tensor in tensors] == [1, 2]


@pytest.mark.parametrize("size", [1000, 5 * MIB, 21 * MIB])
def test_memory_is_not_reused_before_its_copy_is_done(size):
    source, target = pinned(size, 1), torch.zeros(size - 7, dtype=torch.uint8, device="cuda")
    keep_busy(0.5)
    target.copy_(source[7:], non_blocking=True)
    del source
    _others = [pinned(size, 2) for _ in range(4)]
    assert target.eq(1).all()


def test_a_graph_keeps_what_it_copies_from(before):
    target, graph = torch.zeros(4 * MIB, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(pinned(4 * MIB, 3), non_blocking=True)
    torch._C._host_emptyCache()
    pinned(4 * MIB, 9)
    graph.replay()
    assert target.eq(3).all()
    del graph
    torch._C._host_emptyCache()
    assert held() == before


def test_a_fork_shares_pinned_pages_and_leaves_them_in_place():
    tensor = pinned(32 * MIB, 1)
    array = tensor.numpy()
    if (child := os.fork()) == 0:
        os._exit(int(array[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert tensor.fill_(2).cuda().eq(2).all()


def test_the_data_loader_pins_batches_of_every_size():
    data = [torch.full((row * 300_000,), row) for row in range(1, 12)]
    loader = torch.utils.data.DataLoader(data, batch_size=None, num_workers=2, pin_memory=True)
    copies = [(batch.is_pinned(), batch.cuda(non_blocking=True)) for batch in loader]
    assert all(
        is_pinned and torch.equal(copy.cpu(), row)
        for (is_pinned, copy), row in zip(copies, data, strict=True)
    )


def test_more_than_the_host_has_is_an_error():
    with pytest.raises(torch.OutOfMemoryError, match="The host is out of memory"):
        pinned(1 << 46)


def test_large_buffers_start_on_a_4_kib_boundary():
    """Direct I/O needs that, and PyTorch's own pinned memory has it."""
    pinned(64 * MIB)
    _small = pinned(1000)
    buffers = [pinned(size) for size in (3_000_000, MIB + 1, 4 * MIB, 16 * MIB + 512, 32 * MIB)]
    assert [buffer.data_ptr() % 4096 for buffer in buffers] == [0] * 5


def test_small_survivors_do_not_hold_large_segments(before):
    survivors = []
    for _ in range(8):
        pinned(256 * MIB)
        survivors.append(pinned(2 * MIB))
    torch._C._host_emptyCache()
    assert held() - before <= 40 * MIB
