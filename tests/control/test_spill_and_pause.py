"""On the simulated device. tests/native has the same with lagging streams and failing calls."""

import threading
import time
import warnings

import pytest
from memory_cases import contents
from support import GIB, MIB

import torch_pool
from torch_pool import DevicePtr, PauseError


@pytest.fixture
def device():
    return torch_pool.SimulatedDevice("16GiB", budget="1GiB", spill="1GiB")


def test_a_spike_spills_once_warns_once_and_ends(device):
    with pytest.warns(UserWarning, match="spilled 512.00 MiB") as heard:
        spike = [DevicePtr.alloc("768MiB", device) for _ in range(2)]
    spike.append(DevicePtr.alloc("256MiB", device))
    stats = torch_pool.stats(device)
    assert (len(heard), stats.spilled_bytes, stats.held_bytes) == (1, 768 * MIB, GIB)
    assert "spilled" in torch_pool.summary(device)
    with pytest.raises(torch_pool.BudgetExceeded, match="spill=1280MiB covers"):
        DevicePtr.alloc("512MiB", device)
    del spike[:]
    _usual = DevicePtr.alloc("1GiB", device)
    deadline = time.monotonic() + 60
    while (stats := torch_pool.stats(device)).host_bytes and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (stats.host_bytes, stats.spilled_bytes, stats.peak_spilled_bytes) == (0, 0, 768 * MIB)


@pytest.mark.filterwarnings("ignore:torch_pool ran out")
def test_hooks_come_before_a_spill_and_once_in_a_spike(device):
    ran, cache = [], [DevicePtr.alloc("1GiB", device)]
    with torch_pool.guard(device).add_hook(lambda: (ran.append(1), cache.clear())):
        kept = [DevicePtr.alloc("1GiB", device)]
        assert (ran, torch_pool.stats(device).spilled_bytes) == ([1], 0)
        kept += [DevicePtr.alloc("8MiB", device) for _ in range(3)]
    assert (ran, torch_pool.stats(device).spilled_bytes) == ([1, 1], 24 * MIB)


@pytest.mark.filterwarnings("ignore:torch_pool ran out")
def test_unspill_brings_survivors_back(device):
    spike, survivor = DevicePtr.alloc("1GiB", device), DevicePtr.alloc("16MiB", device)
    survivor.copy_linear_from_host(b"survivor")
    assert torch_pool.unspill(device) == 0
    del spike
    assert torch_pool.unspill(device) == 16 * MIB
    assert (torch_pool.stats(device).host_bytes, contents(survivor, 8)) == (0, b"survivor")


def test_a_warning_that_is_an_error_loses_no_memory(device):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="spilled"):
            DevicePtr.alloc("1.5GiB", device)
    assert torch_pool.stats(device).live_bytes == 0


def test_regions_nest_and_belong_to_one_thread(device):
    kept = []
    with torch_pool.region("outer"):
        with torch_pool.region("inner"):
            kept.append(DevicePtr.alloc("8MiB", device))
        memory = torch_pool.MemoryManager(device)
        memory.d_malloc("16MiB")
        other = threading.Thread(target=lambda: kept.append(DevicePtr.alloc("32MiB", device)))
        other.start()
        other.join()
    assert [torch_pool.pause(tag, device=device) >> 20 for tag in ("inner", "outer")] == [8, 16]
    assert torch_pool.pause(device=device) == 32 * MIB
    stats = torch_pool.stats(device)
    assert (stats.held_bytes, stats.paused_bytes, stats.live_bytes) == (0, 56 * MIB, 56 * MIB)
    assert "paused" in torch_pool.summary(device)
    assert torch_pool.resume(device=device) == 56 * MIB
    assert torch_pool.stats(device).host_bytes > 0


def test_a_resume_that_does_not_fit_can_be_tried_again(device):
    pointer = DevicePtr.alloc("64MiB", device)
    pointer.copy_linear_from_host(b"weights")
    with torch_pool.reserve("128MiB", device) as reservation:
        torch_pool.pause(device=device)
        device.neighbour_bytes = "100%"
        with pytest.raises(torch_pool.OutOfMemoryError, match=r"Tried to resume 128\.00 MiB"):
            torch_pool.resume(device=device)
        device.neighbour_bytes = 0
        torch_pool.resume(device=device, free_host_memory=True)
        stats = torch_pool.stats(device)
        assert stats.held_bytes == reservation.reserved_bytes
    assert (stats.host_bytes, contents(pointer, 7)) == (0, b"weights")


def test_each_misuse_gets_its_own_answer(device):
    with torch_pool.region("kv_cache"):
        with pytest.raises(PauseError, match="region 'kv_cache' is not paused"):
            torch_pool.resume("kv_cache", device=device)
        torch_pool.pause("kv_cache", keep=False, device=device)
        with pytest.raises(PauseError, match="cannot allocate while region 'kv_cache' is paused"):
            DevicePtr.alloc(1, device)
    with pytest.raises(PauseError, match="paused already"):
        torch_pool.pause("kv_cache", device=device)
    with pytest.raises(PauseError, match=r"no region 'kv-cache'; the regions are .*'kv_cache'"):
        torch_pool.pause("kv-cache", device=device)
    with pytest.raises(TypeError, match="a tag is a string"):
        torch_pool.pause(device)
    with pytest.raises(TypeError, match="needs a tag"), torch_pool.region(None):
        pass


def test_a_resume_waits_for_room_until_its_timeout():
    device, ran = torch_pool.SimulatedDevice("1GiB", headroom=0), []
    block = DevicePtr.alloc("512MiB", device)
    block.copy_linear_from_host(b"kept")
    torch_pool.pause(device=device)
    device.neighbour_bytes = "768MiB"
    torch_pool.guard(device).add_hook(lambda: ran.append(1))
    with pytest.raises(torch_pool.OutOfMemoryError, match="still paused"):
        torch_pool.resume(timeout="100ms", device=device)
    assert ran == [1]
    threading.Timer(0.1, setattr, (device, "neighbour_bytes", 0)).start()
    assert torch_pool.resume(timeout=600, device=device) == 512 * MIB
    assert contents(block, 4) == b"kept"
    with pytest.raises(ValueError, match="soon"):
        torch_pool.resume(timeout="soon", device=device)
