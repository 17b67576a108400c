"""Budgets, policies, hooks, pressure, the watchdog and scopes, on the simulated device."""

import gc
import queue
import sys
import threading
import weakref

import pytest
import torch
from support import GIB, MIB, ROOT, python, run

import torch_pool
from torch_pool import Pressure


@pytest.fixture
def device():
    return torch_pool.SimulatedDevice("16GiB")


@pytest.fixture
def guard(device):
    return torch_pool.guard(device)


@pytest.fixture
def memory(device):
    return torch_pool.MemoryManager(device)


@pytest.fixture(params=["budget", "full device"])
def four_gib(request, device, guard):
    """Leaves the job 4 GiB, in either way."""
    if request.param == "budget":
        guard.budget = "4GiB"
    else:
        device.neighbour_bytes = "12GiB"


def test_the_budget_caps_what_is_held_and_can_change(device, guard, memory):
    assert torch_pool.guard(device) is guard
    assert guard.budget is guard.last_oom is None
    memory.d_free(memory.d_malloc("10GiB"))
    guard.budget = "25%"
    memory.d_malloc("3GiB")
    with pytest.raises(
        torch_pool.BudgetExceeded, match=r"4\.00 GiB allowed by the budget"
    ) as caught:
        memory.d_malloc("2GiB")
    assert isinstance(caught.value, torch.OutOfMemoryError)
    for source in (caught.value, guard.last_oom):
        assert (source.requested, source.budget, source.used) == (2 * GIB, 4 * GIB, 3 * GIB)
    assert (guard.stats().held_bytes, guard.stats().oom_count) == (3 * GIB, 1)
    guard.budget = None
    memory.d_malloc("2GiB")


def test_a_full_device_is_not_the_budgets_fault(device, guard, memory):
    guard.budget = "12GiB"
    device.neighbour_bytes = "12GiB"
    with pytest.raises(torch_pool.OutOfMemoryError, match="other processes") as caught:
        memory.d_malloc("5GiB")
    assert not isinstance(caught.value, torch_pool.BudgetExceeded)


@pytest.mark.parametrize(("headroom", "left"), [("auto", GIB), ("64MiB", 64 * MIB), ("off", 0)])
def test_headroom_comes_back_after_a_job_fills_the_device(device, guard, memory, headroom, left):
    guard.configure(headroom=headroom)
    memory.d_free(memory.d_malloc("100%"))
    assert device.free_bytes == guard.stats().headroom_bytes == left


def test_retry_after_free_collects_cycles_and_warns_once(four_gib, device, guard):
    def abandon():
        cycle = [torch_pool.MemoryManager(device)]
        cycle.append(cycle)
        cycle[0].d_malloc("400MiB")

    gc.disable()
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [abandon() for _ in range(100)]
        guard.configure(on_oom="retry_after_free")
        with pytest.warns(UserWarning, match="reference cycles") as warned:
            [abandon() for _ in range(100)]
    finally:
        gc.enable()
    assert len(warned) == 1


def test_wait_and_retry_waits_for_another_thread(four_gib, guard, memory):
    guard.configure(on_oom="wait_and_retry", oom_timeout="50ms")
    held = memory.d_malloc("3GiB")
    with pytest.raises(torch.OutOfMemoryError):
        memory.d_malloc("3GiB")
    guard.configure(oom_timeout=60)
    threading.Timer(0.1, memory.d_free, (held,)).start()
    memory.d_malloc("3GiB")
    assert guard.stats().oom_count == 1


def test_wait_and_retry_waits_for_a_neighbour_but_not_for_the_impossible(device, guard, memory):
    guard.configure(on_oom="wait_and_retry", oom_timeout="inf", budget="10GiB")
    for size in ("11GiB", "17GiB"):
        with pytest.raises(torch.OutOfMemoryError):
            memory.d_malloc(size)
    device.neighbour_bytes = "12GiB"
    threading.Timer(0.1, setattr, (device, "neighbour_bytes", 0)).start()
    assert memory.d_malloc("8GiB")


def test_checkpoint_and_fail_saves_once_with_memory_to_spare(four_gib, guard, memory):
    def fill():
        while True:
            memory.d_malloc("2MiB")

    saves = []
    guard.configure(on_oom="checkpoint_and_fail")
    with guard.protect(lambda: saves.append("needless")), pytest.raises(torch.OutOfMemoryError):
        memory.d_malloc("5GiB")
    with (
        pytest.raises(torch.OutOfMemoryError),
        guard.protect(lambda: saves.append(memory.d_malloc("256MiB"))),
    ):
        fill()
    assert len(saves) == 1
    assert guard.stats().used_bytes == 4 * GIB


def test_protect_warns_under_another_policy(guard):
    with pytest.warns(UserWarning, match="checkpoint_and_fail"), guard.protect(print):
        assert guard.stats().used_bytes == 0


def test_hooks_run_in_order_until_enough_is_free(four_gib, guard, memory):
    ran = []

    def add(name, **options):
        address = memory.d_malloc("768MiB")
        return guard.add_hook(lambda: (ran.append(name), memory.d_free(address)), name, **options)

    add("last", priority=-1)
    add("modest", estimated_bytes="1MiB")
    add("generous", estimated_bytes="1GiB")
    add("greedy", priority=9, overhead_bytes="1GiB")
    add("removed", priority=8).remove()
    guard.add_hook(lambda: ran.append("useless"), priority=5, overhead_bytes="100MiB")
    memory.d_malloc("1.5GiB")
    assert ran == ["useless", "generous", "modest"]
    assert (guard.stats().hooks_run, guard.last_oom) == (3, None)


def test_a_hook_that_allocates_or_raises_does_no_harm(four_gib, guard, memory):
    held = memory.d_malloc("3GiB")
    guard.configure(on_oom="wait_and_retry", oom_timeout="inf")
    guard.add_hook(lambda: memory.d_malloc("3GiB"), name="greedy", priority=2)
    guard.add_hook(lambda: 1 / 0, name="broken", priority=1)
    guard.add_hook(lambda: memory.d_free(held))
    with pytest.warns(UserWarning, match="out-of-memory hook") as warned:
        memory.d_malloc("2GiB")
    assert [str(each.message).split("'")[1] for each in warned] == ["greedy", "broken"]


def test_a_removed_hook_is_let_go_of(guard):
    def hook():
        pass

    watched = weakref.ref(hook)
    with guard.add_hook(hook):
        del hook
        assert watched()
    assert watched() is None
    with pytest.raises(TypeError, match="expected a function"):
        guard.add_hook("free")


def test_listeners_hear_each_change_on_another_thread(guard, memory):
    guard.budget = "1000MiB"
    heard = queue.Queue()
    with guard.add_listener(lambda level: heard.put((level, threading.current_thread()))):
        levels, blocks = [], []
        for size in (698, 2, 200, 50, 50):
            blocks.append(memory.d_malloc(size * MIB))
            levels.append(guard.pressure)
        assert levels == list(Pressure)
        for address in reversed(blocks):
            memory.d_free(address)
        changes = [heard.get(timeout=60) for _ in range(8)]
    assert [level for level, _ in changes] == [1, 2, 3, 4, 3, 2, 1, 0]
    assert threading.current_thread() not in {thread for _, thread in changes}


def test_a_neighbour_raises_the_pressure_and_a_broken_listener_stops_no_other(device, guard):
    heard = queue.Queue()
    for _ in range(20):
        guard.add_listener(print).remove()
    with guard.add_listener(lambda level: 1 / 0), guard.add_listener(heard.put):
        device.neighbour_bytes = "92%"
        assert heard.get(timeout=60) is guard.pressure is Pressure.MEDIUM


def test_the_watchdog_holds_a_loop_while_memory_is_short(device, guard):
    assert guard.wait_if_paused()
    device.neighbour_bytes = "15GiB"
    guard.start_watchdog("2GiB", interval="5ms")
    assert guard.paused
    assert not guard.wait_if_paused(timeout=0.05)
    threading.Timer(0.1, setattr, (device, "neighbour_bytes", 0)).start()
    assert guard.wait_if_paused(timeout=60)
    guard.start_watchdog("100%", interval=1)
    device.neighbour_bytes = "1GiB"
    guard.stop_watchdog()
    assert not guard.paused
    with pytest.raises(ValueError, match="more than zero"):
        guard.start_watchdog("1GiB", interval=0)


def test_threads_stop_cleanly_at_exit_and_are_not_missed_after_a_fork():
    code = """
    import os, sys, warnings, torch_pool
    warnings.simplefilter("ignore", DeprecationWarning)
    device = torch_pool.SimulatedDevice("1GiB")
    guard = torch_pool.guard(device)
    guard.start_watchdog("1MiB", interval="1ms")
    guard.add_listener(print), guard.add_hook(print)
    kept = torch_pool.reserve("100MiB", device), torch_pool.MemoryManager(device)
    if os.fork():
        sys.exit(os.wait()[1])
    """
    result = python(code, timeout=120)
    assert result.stdout + result.stderr == ""


def test_scopes_nest_and_leave_the_pools_peaks_alone(device, memory):
    memory.d_free(memory.d_malloc("8GiB"))
    before = memory.d_malloc("1GiB")
    with torch_pool.track("step", device) as step:
        memory.d_free(memory.d_malloc("4GiB"))
        with torch_pool.track("forward", device) as forward:
            memory.d_malloc("2GiB")
            assert forward.change_bytes == 2 * GIB
            memory.d_free(before)
    memory.d_malloc("5GiB")
    assert (step.change_bytes, step.current_bytes, step.peak_bytes) == (GIB, 2 * GIB, 5 * GIB)
    assert repr(forward) == "<forward: +1.00 GiB, now 2.00 GiB, peak 3.00 GiB>"
    assert torch_pool.stats(device).peak_live_bytes == 8 * GIB


def test_without_a_gpu_the_error_points_to_the_simulated_device():
    code = "import torch_pool; torch_pool.reserve('1GiB')"
    result = python(code, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert "device=SimulatedDevice" in result.stderr


def test_the_example_of_reserving_runs_without_a_gpu():
    output = run(sys.executable, ROOT / "examples/reserve.py").stdout
    assert "the neighbour is refused" in output
