"""The guard, with real tensors."""

import gc
import queue
import signal
import sys
import threading

import pytest
import torch
from gpu_support import capped, gibibytes, mebibytes
from support import GIB, MIB, ROOT, python, run

import torch_pool


@pytest.fixture
def guard():
    torch_pool.enable(budget="4GiB")
    return torch_pool.guard()


def test_the_budget_is_the_memory_fraction(guard):
    total = torch.cuda.mem_get_info()[1]
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(4 * GIB / total)
    _kept = gibibytes(3)
    with pytest.raises(torch.OutOfMemoryError, match="allowed by the budget") as caught:
        gibibytes(2)
    assert "Largest live blocks: 3.00 GiB" in str(caught.value)
    last = guard.last_oom
    assert (last.requested, last.budget) == (2 * GIB, 4 * GIB)
    assert last.used == torch.cuda.memory_allocated()
    with capped(8 * GIB):
        assert guard.budget == pytest.approx(8 * GIB, abs=1)
    assert guard.budget is None


def test_unreachable_tensors_are_collected(guard):
    def abandon():
        cycle = [mebibytes(400)]
        cycle.append(cycle)

    guard.configure(on_oom="retry_after_free")
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="reference cycles"):
            [abandon() for _ in range(100)]
    finally:
        gc.enable()
    assert torch.cuda.memory_stats()["num_ooms"] == 0


def test_hooks_run_on_the_autograd_thread(guard):
    class NeedsScratch(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value * 2

        @staticmethod
        def backward(context, gradient):
            gibibytes(2).zero_()
            return gradient * 2

    cache, threads = [gibibytes(3)], []
    value = torch.ones(1, device="cuda", requires_grad=True)
    with (
        guard.add_hook(lambda: gibibytes(2), name="greedy", priority=2),
        guard.add_hook(lambda: threads.append(threading.get_ident()), priority=1),
        guard.add_hook(cache.clear),
        pytest.warns(UserWarning, match="'greedy' raised"),
    ):
        NeedsScratch.apply(value).backward()
    assert value.grad.item() == 2
    assert not cache
    assert threads[0] != threading.get_ident()


def test_a_waiting_operator_lets_other_threads_run_and_hears_ctrl_c(guard):
    guard.configure(on_oom="wait_and_retry", oom_timeout=30)
    held = [gibibytes(3)]
    threading.Timer(0.2, held.clear).start()
    pointer = torch.cuda.caching_allocator_alloc(3 * GIB)  # This call keeps the GIL.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, (signal.SIGINT,)).start()
    with pytest.raises(KeyboardInterrupt):
        gibibytes(3)
    signal.signal(signal.SIGINT, earlier)
    torch.cuda.caching_allocator_delete(pointer)


def test_ctrl_c_ends_a_wait_inside_a_backward_pass():
    """The wait is on the autograd thread, and Python handles signals only on the main one."""
    code = """
    import os, signal, threading, torch, torch_pool
    torch_pool.enable(budget="1.5GiB", on_oom="wait_and_retry", oom_timeout="inf")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    weights = torch.ones(1 << 28, device="cuda", requires_grad=True)
    loss = weights.sum()
    ctrl_c = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    loss.register_hook(lambda _: ctrl_c.start())
    try:
        loss.backward()  # The gradient does not fit beside the weights.
    except KeyboardInterrupt:
        print("interrupted")
    torch_pool.enable(budget="off")
    weights.sum().backward()
    print(weights.grad[-1].item())
    """
    assert python(code, timeout=60).stdout == "interrupted\n1.0\n"


def test_cudnn_benchmarking_sets_off_no_hook(guard):
    guard.budget = "1.5GiB"
    images = torch.randn(32, 64, 200, 200, device="cuda")
    convolution = torch.nn.Conv2d(64, 64, 5, padding=2).cuda()
    ran = []
    with guard.add_hook(lambda: ran.append(1)), torch.backends.cudnn.flags(True, benchmark=True):
        assert convolution(images).shape == images.shape
    assert not ran


def test_pressure_and_scopes_follow_tensors(guard):
    heard = queue.Queue()
    gibibytes(3.9)
    with guard.add_listener(heard.put), torch_pool.track("spike") as spike:
        gibibytes(3)
        assert [heard.get(timeout=30) for _ in range(2)] == [1, 0]
    assert (spike.change_bytes, spike.peak_bytes - spike.current_bytes) == (0, 3 * GIB)
    assert torch.cuda.max_memory_allocated() > 3.8 * GIB


def test_a_manager_shares_the_pool_and_the_budget_with_tensors(guard):
    gibibytes(3)
    with torch_pool.MemoryManager(torch.device("cuda")) as memory:
        address = memory.d_malloc("3GiB", torch.cuda.Stream())
        with pytest.raises(torch_pool.BudgetExceeded):
            memory.d_malloc("2GiB")
        storage = torch._C._construct_storage_from_data_pointer(
            address, torch.device("cuda:0"), MIB
        )
        assert torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).fill_(1).all()
    assert torch.cuda.max_memory_reserved() <= 4 * GIB


def test_a_manager_works_beside_the_stock_allocator():
    code = """
    import torch, torch_pool
    memory = torch_pool.MemoryManager()
    memory.d_free(memory.d_malloc("64MiB", torch.cuda.Stream()))
    graph, source = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    with torch.cuda.graph(graph):
        output = source + 1
        memory.d_malloc("64MiB", stream=0)
    graph.replay()
    print(output.item(), torch.cuda.get_allocator_backend(), torch_pool.guard().stats().used_bytes)
    """
    assert python(code).stdout == f"2.0 native {64 * MIB}\n"


def test_the_guard_says_that_it_does_not_cover_the_stock_allocator():
    code = """
    import torch_pool
    guard = torch_pool.guard()
    guard.budget = "1GiB"
    guard.configure(spill="1GiB")
    guard.add_hook(print)
    """
    assert python(code).stderr.count("UserWarning: tensors are not covered") == 3


def test_the_settings_reserve_at_first_use_and_the_job_exits_cleanly():
    code = """
    import torch, torch_pool
    tensor = torch.ones(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    guard = torch_pool.guard()
    guard.start_watchdog("1MiB", "1ms"), guard.add_listener(print), guard.add_hook(print)
    kept = torch_pool.reserve("1GiB"), torch_pool.MemoryManager()
    print(torch.cuda.memory_reserved() >> 30, guard.budget >> 30)
    """
    result = python(code, env={"TORCH_POOL": "reserve=2GiB,budget=6GiB"})
    assert result.stdout + result.stderr == "3 6\n"


def test_training_survives_through_a_hook_then_leaves_a_checkpoint_that_loads(tmp_path):
    output = run(sys.executable, ROOT / "examples/survive_oom.py", tmp_path / "saved.pt").stdout
    cached = [line.split()[-3] for line in output.splitlines() if line.startswith("<step")]
    assert cached == ["10", "10", "0", "0"], output
    assert output.count("saved before step 4") == 1
    assert "CUDA out of memory." in output
    checkpoint = torch.load(tmp_path / "saved.pt")
    assert checkpoint["step"] == 4
    assert all(weight.isfinite().all() for weight in checkpoint["model"].values())
