"""Reservations and the memory manager, on the simulated device."""

import pickle
import signal
import threading

import pytest
import torch
from support import GIB, MIB

import torch_pool
from torch_pool import MemoryManager, SimulatedDevice, reserve


@pytest.fixture
def device():
    return SimulatedDevice("16GiB")


def test_a_neighbour_cannot_take_reserved_memory_even_after_empty_cache(device):
    with reserve("12GiB", device=device) as reservation, MemoryManager(device) as memory:
        assert (reservation.reserved_bytes, reservation.device_ordinal) == (12 * GIB, 0)
        assert repr(reservation) == "<MemoryReservation: 12.00 GiB, on a simulated device>"
        memory.d_free(memory.d_malloc("12GiB"))
        assert torch_pool.stats(device).peak_held_bytes == 12 * GIB
        torch_pool.guard(device).empty_cache()
        with pytest.raises(torch_pool.OutOfMemoryError, match=r"4\.00 GiB is free"):
            device.neighbour_bytes = "10GiB"
        device.neighbour_bytes = "4GiB"
        memory.d_malloc("12GiB")
    assert reservation.reserved_bytes == 0
    assert device.free_bytes == 12 * GIB


def test_reservations_add_up_and_releasing_one_spares_live_memory(device):
    first, second = reserve("25%", device), reserve(2 * GIB, device)
    memory = MemoryManager(device)
    address = memory.d_malloc(5 * GIB)
    assert device.free_bytes == 10 * GIB
    del first
    assert device.free_bytes == 11 * GIB
    memory.d_free(address)
    torch_pool.guard(device).empty_cache()
    assert device.free_bytes == 14 * GIB
    torch_pool.guard(device).release_reservation()
    second.release()
    assert (second.reserved_bytes, device.free_bytes) == (0, 16 * GIB)


def test_it_is_all_or_nothing_and_says_what_was_free(device):
    device.neighbour_bytes = "10GiB"
    with pytest.raises(
        torch.OutOfMemoryError, match=r"reserve 8\.00 GiB.* 6\.00 GiB is free"
    ) as caught:
        reserve("8GiB", device, timeout="50ms")
    assert caught.value.device_free == device.free_bytes == 6 * GIB
    assert pickle.loads(pickle.dumps(caught.value)).requested == 8 * GIB
    with pytest.raises(torch_pool.OutOfMemoryError):
        reserve("17GiB", device, timeout="inf")


def test_a_timeout_waits_for_the_neighbour(device):
    device.neighbour_bytes = "10GiB"
    threading.Timer(0.1, setattr, (device, "neighbour_bytes", 0)).start()
    assert reserve("8GiB", device, timeout=60).reserved_bytes == 8 * GIB


def test_ctrl_c_ends_the_wait(device):
    device.neighbour_bytes = "10GiB"
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, (signal.SIGINT,)).start()
    with pytest.raises(KeyboardInterrupt):
        reserve("8GiB", device, timeout=600)
    signal.signal(signal.SIGINT, earlier)
    assert device.free_bytes == 6 * GIB


def test_a_reservation_and_the_budget_refuse_each_other(device):
    guard = torch_pool.guard(device)
    guard.budget = "8GiB"
    with reserve("6GiB", device):
        with pytest.raises(torch_pool.BudgetExceeded, match="raise the budget"):
            reserve("3GiB", device, timeout="inf")
        with pytest.raises(torch_pool.Error, match=r"less than the 6\.00 GiB reserved"):
            guard.budget = "4GiB"
    assert guard.budget == 8 * GIB


def test_the_setting_reserves_at_first_use_and_an_impossible_one_keeps_failing():
    device = SimulatedDevice("16GiB", reserve="12GiB")
    memory, guard = MemoryManager(device), torch_pool.guard(device)
    device.neighbour_bytes = "10GiB"
    for _ in range(2):
        with pytest.raises(torch_pool.OutOfMemoryError, match="Tried to reserve"):
            memory.d_malloc(1)
    device.neighbour_bytes = 0
    memory.d_malloc(1)
    guard.configure(reserve="12GiB", slack="1%")
    assert device.free_bytes == 4 * GIB
    guard.configure(reserve="2GiB")
    assert (guard.stats().reserved_bytes, device.free_bytes) == (2 * GIB, 14 * GIB)
    guard.release_reservation()
    guard.configure(slack=0)
    assert device.free_bytes == 16 * GIB - 2 * MIB


def test_a_manager_frees_what_it_owns_when_closed_or_dropped(device):
    closed, dropped = MemoryManager(device), MemoryManager(device)
    assert closed.d_malloc(100) % 512 == dropped.d_malloc("1GiB", stream=7) % 512 == 0
    closed.close()
    closed.close()
    assert torch_pool.stats(device).live_bytes == GIB
    del dropped
    assert torch_pool.stats(device).live_bytes == 0
    with pytest.raises(torch_pool.ClosedError):
        closed.d_malloc(1)
    assert "simulated device" in torch_pool.summary(device)
    assert "time in driver calls" in torch_pool.summary(device)
    assert torch_pool.stats(device).driver_microseconds > 0
    assert torch_pool.stats(device).ignored_driver_errors == 0


def test_bad_pointers_and_sizes_change_nothing(device):
    memory, other = MemoryManager(device), MemoryManager(device)
    freed, foreign, live = memory.d_malloc(MIB), other.d_malloc(MIB), memory.d_malloc(MIB)
    memory.d_free(freed)
    before = torch_pool.stats(device)
    for address in (0, -1, 1 << 70, freed, foreign, live + 512):
        with pytest.raises(torch_pool.InvalidPointerError):
            memory.d_free(address)
    for size in (0, -1, 1 << 70, 0.5, "lots"):
        with pytest.raises(torch_pool.InvalidSizeError):
            memory.d_malloc(size)
    with pytest.raises(ValueError, match="not the handle of a stream"):
        memory.d_malloc(1, stream=-1)
    with pytest.raises(TypeError, match=r"expected a torch\.cuda\.Stream"):
        memory.d_malloc(1, stream="side")
    with pytest.raises(ValueError, match="such as 16GiB"):
        SimulatedDevice("50%")
    assert torch_pool.stats(device) == before
