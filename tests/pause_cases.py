"""Pauses beside code that uses tensors, on a GPU and on the simulated device."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB

import torch_pool


@contextlib.contextmanager
def counting_in(tensor, add):
    """Another thread adds one to the tensor again and again. No addition may be lost."""
    done = threading.Event()

    def count():
        times = 0
        while not done.is_set() or times == 0:
            add(tensor)
            times += 1
        return times

    with ThreadPoolExecutor(1) as thread:
        counted = thread.submit(count)
        try:
            yield
        finally:
            done.set()
    assert tensor.min() == tensor.max() == counted.result()


def add_in_a_long_backward_pass(tensor):
    """It goes from one operator to the next without the GIL, for long."""
    weight = tensor.new_zeros(tensor.shape, requires_grad=True)
    weight.grad = tensor
    loss = weight.sum()
    slow = torch.ones(256, 256, device=tensor.device, requires_grad=True)
    for _ in range(300):
        slow = slow.sin()
    (loss + slow.sum()).backward()


@pytest.mark.parametrize("add", [lambda tensor: tensor.add_(1), add_in_a_long_backward_pass])
def test_a_pause_loses_no_write_of_another_thread(bench, add):
    with torch_pool.region("counter"):
        counter = torch.zeros(4 * MIB, device=bench.where)
    with counting_in(counter, add):
        for _ in range(8):
            for swap in (torch_pool.pause, torch_pool.resume):
                assert swap("counter", device=bench.device) >= 16 * MIB
                time.sleep(0.002)
    torch_pool.pause("counter", device=bench.device)
    torch_pool.resume("counter", device=bench.device, free_host_memory=True)


@pytest.mark.filterwarnings("ignore:.*spill")
def test_unspilling_loses_no_write_of_another_thread(bench):
    for _ in range(4):
        bench.limit(8 * MIB, offload="off", spill="1GiB")
        counter = torch.zeros(8 * MIB, device=bench.where)
        bench.guard.configure(budget="off", spill="off")
        with counting_in(counter, lambda tensor: tensor.add_(1)):
            assert torch_pool.unspill(bench.device) > 0
        del counter


def test_a_touch_of_a_discarded_tensor_raises_and_harms_nothing(bench):
    with torch_pool.region("cache"):
        cache = torch.ones(MIB, device=bench.where)
    weight = torch.ones(MIB, device=bench.where, requires_grad=True)
    loss, address = (weight * cache).sum(), cache.data_ptr()
    torch_pool.pause("cache", keep=False, device=bench.device)
    touches = [cache.sum, cache.zero_, cache[5].item, cache.clone, lambda: cache.double().cpu()]
    for touch in [*touches, lambda: torch.cat([weight, cache]), loss.backward]:
        with pytest.raises(torch_pool.PauseError, match="this tensor is paused"):
            touch()
    assert (cache.view(2, -1)[1].shape, cache.data_ptr()) == ((MIB // 2,), address)
    assert torch.ones_like(cache).sum() == weight.sum() == MIB
    torch_pool.resume("cache", device=bench.device)
    assert cache.fill_(2).sum() == 2 * MIB
