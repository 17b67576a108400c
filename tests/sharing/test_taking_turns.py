"""Real processes on one simulated device."""

import sys

import pytest
from jobs import JobError, at_once, soon
from support import PRETEND_GPU, ROOT, needs_cuda_build, python, run

import torch_pool
from torch_pool._cli.statuses import read_statuses


def is_waiting(job):
    return any(status.pid == job.pid and status.waited_for > 0 for status in read_statuses())


def test_jobs_that_peak_at_different_times_need_only_one_peak(tenant):
    all_jobs = [tenant() for _ in range(4)]
    for job in all_jobs * 2:
        assert job.run("step(176); result = on_device()") >= 176


def test_a_lender_need_not_run_python(tenant):
    lender = tenant("step(200)")
    lender.start("import ctypes; ctypes.PyDLL(None).sleep(1000)")  # It keeps the GIL.
    assert tenant().run("rise(200); result = on_device()") >= 200


def test_a_resume_gets_idle_memory_too(tenant):
    sleeper = tenant("rise(200); torch_pool.pause(device=device)")
    tenant("step(200)")
    assert sleeper.run("result = torch_pool.resume(device=device); fall(200)") >= 200 << 20


def test_jobs_that_peak_at_once_all_finish(tenant):
    code = """
    rise(16)
    for _ in range(10):
        for _ in range(20):
            rise(8)
            time.sleep(random.random() / 1000)
        fall(160)
    fall(16)
    result = torch_pool.guard(device).stats().oom_count
    """
    assert at_once([tenant() for _ in range(4)], code) == [0] * 4


@pytest.mark.parametrize("step", ["step(176)", "torch_pool.DevicePtr.alloc('176MiB', device)"])
def test_a_job_that_never_pauses_lets_another_have_a_turn(tenant, step):
    busy = tenant(f"rise(16); {step}")
    busy.start(f"while True: {step}")
    assert tenant().run("step(200); result = torch_pool.guard(device).stats().oom_count") == 0


def test_a_request_that_can_never_fit_does_not_wait(tenant):
    tenant("kept = torch_pool.reserve('64MiB', device); rise(128)")
    with pytest.raises(JobError, match="OutOfMemoryError"):
        tenant("torch_pool.DevicePtr.alloc('200MiB', device)", oom_timeout="inf")


def test_ranks_of_one_job_lend_but_never_wait_for_each_other(tenant):
    rank = {"environment": {"WORLD_SIZE": "2", "MASTER_PORT": "1"}, "oom_timeout": "inf"}
    tenant("step(200); rise(96)", **rank)
    second = tenant("rise(128)", **rank)
    with pytest.raises(JobError, match="OutOfMemoryError"):
        second.run("rise(64)")


def test_a_job_is_moved_beside_threads_that_sleep_but_not_beside_one_in_native_code(tenant):
    busy_thread = """
    import hashlib
    arguments = "sha256", b"", b"", 2**31 - 1
    threading.Thread(target=hashlib.pbkdf2_hmac, args=arguments, daemon=True).start()
    rise(104)
    """
    idle_threads = """
    from multiprocessing.pool import ThreadPool
    def count():
        while True:
            time.sleep(random.random() / 100)
    threading.Thread(target=count, daemon=True).start()
    workers = ThreadPool(2)
    rise(104)
    """
    busy, idle = tenant(busy_thread), tenant(idle_threads)
    code = "rise(104); fall(208); result = torch_pool.stats(device).host_bytes > 0"
    idle.start(code)
    soon(lambda: is_waiting(idle))
    assert (busy.run(code), idle.finish()) == (False, True)


def test_models_alternate_and_keep_their_contents(tenant):
    first, second = (tenant("with turn(): rise(200)") for _ in range(2))
    for job, other in [(first, second), (second, first)] * 2:
        assert job.run("with turn(), turn(): step(16); result = on_device()") >= 200
        assert other.run("result = on_device()") <= 56
    at_once([first, second], "with turn(): fall(200)")


def test_priority_says_who_goes_first(tenant):
    low, high = (tenant("with turn(): rise(200)", priority=rank) for rank in (0, 5))
    holder = tenant("block = turn(); block.__enter__(); rise(248)")
    for job in (low, high):
        job.start("with turn(): result = time.monotonic()")
        soon(lambda job=job: is_waiting(job))
    holder.run("block.__exit__(None, None, None)")
    assert high.finish() < low.finish()


def test_a_turn_without_room_warns_and_still_works(tenant):
    model = tenant("with turn(): rise(200)", oom_timeout=0.1)
    tenant("rise(200)")
    code = """
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with turn():
            fall(200)
    result = str(heard[0].message)
    """
    assert "could not bring" in model.run(code)


def test_each_cell_of_a_notebook_is_a_turn(tenant, tmp_path):
    code = """
    from IPython.core.interactiveshell import InteractiveShell
    from torch_pool._control.turns import CellTurns
    shell = InteractiveShell.instance(user_ns=dict(globals()))
    def cell(code):
        outcome = shell.run_cell(code)
        outcome.raise_error()
        return outcome.result
    cell("CellTurns(get_ipython(), device); get_ipython().run_cell(''); rise(200)")
    """
    notebook = tenant(code, environment={"IPYTHONDIR": str(tmp_path)})
    tenant("step(200)")
    assert notebook.run("result = on_device()") <= 56
    assert notebook.run("result = cell('held = on_device(); fall(200); held')") >= 200


@needs_cuda_build
def test_enabling_in_a_cell_begins_the_turns_without_starting_cuda(tmp_path):
    code = """
from IPython.core.interactiveshell import InteractiveShell
from torch_pool._loader.extension import native
for name in ("enter_turn_everywhere", "leave_turn_everywhere"):
    call = getattr(native(), name)
    setattr(native(), name, lambda name=name, call=call: (print(name[:5]), call()))
for cell in ("%load_ext torch_pool", "", "print('cell')"):
    InteractiveShell.instance().run_cell(cell)
print(native().is_started())
"""
    output = python(PRETEND_GPU + code, env={"IPYTHONDIR": str(tmp_path)}).stdout
    assert output.split() == ["enter", "leave", "enter", "cell", "leave", "False"]


def test_a_turn_does_nothing_in_a_job_that_does_not_cooperate():
    device = torch_pool.SimulatedDevice("64MiB")
    with torch_pool.turn(), torch_pool.turn(device):
        block = torch_pool.DevicePtr.alloc("32MiB", device)
    assert torch_pool.stats(device).held_bytes == block.nbytes


@pytest.mark.parametrize("priority", ["high", 1.5, True, 10**10])
def test_a_priority_is_a_whole_number(priority):
    with pytest.raises(ValueError, match=r"priority: .* is not a whole number"):
        torch_pool.SimulatedDevice("64MiB", priority=priority)


def test_the_example_runs_without_a_gpu(shared_folder):
    output = run(sys.executable, ROOT / "examples/share_a_gpu.py").stdout
    assert (output.count("finished"), output.count("model has its turn")) == (4, 4)
