"""A change of settings is all or nothing, and a resume is served like any request."""

import pytest
from support import GIB

import torch_pool


def started(**settings):
    device = torch_pool.SimulatedDevice("16GiB", **settings)
    memory = torch_pool.MemoryManager(device)
    memory.d_malloc(1)
    return device, memory, torch_pool.guard(device)


def test_a_change_that_fails_leaves_every_setting_and_the_reservation():
    device, _memory, guard = started(reserve="8GiB")
    device.neighbour_bytes = "8GiB"
    with pytest.raises(torch_pool.OutOfMemoryError):
        guard.configure(reserve="9GiB", budget="12GiB")
    with pytest.raises(torch_pool.Error, match="less than"):
        guard.configure(reserve="6GiB", budget="4GiB")
    assert (guard.stats().reserved_bytes, guard.budget) == (8 * GIB, None)


def test_limits_are_judged_together():
    _device, _memory, guard = started(reserve="8GiB")
    guard.configure(reserve="2GiB", budget="4GiB")
    assert (guard.stats().reserved_bytes, guard.budget) == (2 * GIB, 4 * GIB)
    guard.configure(reserve="6GiB", budget="7GiB")
    assert (guard.stats().reserved_bytes, guard.budget) == (6 * GIB, 7 * GIB)
    guard.configure(reserve="off", virtual_memory=False)
    assert guard.stats().reserved_bytes == 0


def test_a_released_reservation_returns_only_when_it_is_asked_for():
    _device, _memory, guard = started(reserve="4GiB")
    guard.release_reservation()
    guard.configure(slack="1%")
    assert guard.stats().reserved_bytes == 0
    guard.configure(reserve="4GiB")
    assert guard.stats().reserved_bytes == 4 * GIB


def test_a_resume_runs_the_hooks():
    device, memory, guard = started()
    with torch_pool.region("resumed by a hook"):
        memory.d_malloc("6GiB")
    torch_pool.pause("resumed by a hook", keep=False, device=device)
    cached = [memory.d_malloc("12GiB")]
    with guard.add_hook(lambda: memory.d_free(cached.pop())):
        assert torch_pool.resume("resumed by a hook", device=device) == 6 * GIB
    assert not cached
