"""Neighbours that die, stop or hang, and a folder that cannot be used."""

import os
import random
import shutil
import signal
import time

import pytest
from jobs import JobError, soon

from torch_pool._cli.statuses import read_statuses

LOOP = """
{before}
while not os.path.exists({stop!r}):
    {work}
    time.sleep(random.random() / 100)
{after}
result = "finished"
"""
KINDS = {
    "sweep": ("rise(8)", "step(8 * random.randint(15, 22))", "fall(8)"),
    "turns": ("with turn(): rise(160)", "with turn(): step(24)", "with turn(): fall(160)"),
    "server": (
        "weights = load(16); threads = [Counter(weights[at::2], pause=0.5) for at in (0, 1)]",
        "pass",
        "assert all(each.has_lost_nothing() for each in threads)",
    ),
}


def status_of(job):
    return next((status for status in read_statuses() if status.pid == job.pid), None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCH_POOL_TEST_SEEDS", "1"))))
def test_random_kills_and_stops_cost_the_others_nothing(tenant, servers, tmp_path, seed):
    chance, stop = random.Random(seed), tmp_path / "stop"

    def start(kind):
        before, work, after = KINDS[kind]
        job = servers(1)[0] if kind == "server" else tenant()
        job.start(LOOP.format(stop=str(stop), before=before, work=work, after=after))
        return job

    survivors = [start(kind) for kind in KINDS]
    for _ in range(4):
        victim = start(chance.choice(list(KINDS)))
        time.sleep(chance.random() / 2)
        if chance.random() < 0.5:
            victim.signal(signal.SIGSTOP)
            time.sleep(chance.random() / 4)
        victim.kill()
    stop.touch()
    assert [job.finish() for job in survivors] == ["finished"] * 3


def test_a_stopped_neighbour_loses_its_claim_and_is_named(tenant):
    stopped = tenant("step(200); rise(104)")
    other = tenant("rise(104)", oom_timeout=3.5)
    stopped.signal(signal.SIGSTOP)
    with pytest.raises(JobError, match=rf"Process {stopped.pid} .* was asked, and did not answer"):
        other.run("rise(104)")
    other.run("fall(104)")
    stopped.signal(signal.SIGCONT)
    stopped.run("fall(104)")


def test_a_neighbour_that_hangs_in_its_turn_ends_the_wait_in_an_error(tenant):
    hung = tenant("block = turn(); block.__enter__(); rise(200)")
    with pytest.raises(
        JobError, match=rf"Process {hung.pid} \(.*\) holds 20\d.00 MiB; it was asked"
    ):
        tenant("rise(200)", oom_timeout=0.2)


def test_a_neighbour_that_hangs_with_the_gil_is_passed_over_for_one_that_is_idle(tenant):
    idle, hung = tenant("rise(104)"), tenant("rise(104)")
    hung.start("import ctypes; ctypes.PyDLL(None).sleep(1000)")
    soon(lambda: {status_of(job).phase for job in (idle, hung)} == {"resting"})
    tenant("rise(104)", oom_timeout=30)
    idle.run("fall(104)")


def test_ctrl_c_ends_a_wait_and_the_place_in_line(tenant):
    waiter = tenant(oom_timeout="inf")
    tenant("rise(200)")
    waiter.start("torch_pool.DevicePtr.alloc('100MiB', device)")
    soon(lambda: status_of(waiter).waited_for)
    waiter.signal(signal.SIGINT)
    with pytest.raises(JobError, match="KeyboardInterrupt"):
        waiter.finish()
    assert status_of(waiter).waited_for == 0


def test_the_error_says_who_was_not_asked(tenant):
    leave = "torch_pool.guard(device).configure(cooperate=False)"
    loner = tenant(f"{leave}; step(200)")
    other = tenant()
    soon(lambda: status_of(loner).held >= 200 << 20)
    with pytest.raises(JobError, match=rf"Process {loner.pid} .* not asked, because it does not"):
        other.run("rise(200)")
    soon(lambda: status_of(other).held)
    with pytest.raises(JobError, match=rf"Process {other.pid} .* not asked, because this job"):
        loner.run("rise(256)")


def test_a_forked_child_takes_no_part(tenant):
    code = """
    step(8)
    reading, writing = os.pipe()
    warnings.simplefilter("ignore")
    if (result := os.fork()) == 0:
        with turn():
            os.write(writing, b".")
            time.sleep(120)
        os._exit(0)
    os.read(reading, 1)
    """
    parent = tenant()
    child = parent.run(code)
    try:
        assert [status.pid for status in read_statuses()] == [parent.pid]
        parent.signal(signal.SIGKILL)
        soon(lambda: read_statuses() == [])
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_job_posts_its_card_again_if_the_folder_is_removed(tenant, shared_folder):
    job = tenant()
    shutil.rmtree(shared_folder, ignore_errors=True)
    assert soon(lambda: status_of(job)).cooperates


def test_without_a_usable_folder_a_job_runs_alone_and_says_so_once(tenant, shared_folder):
    shared_folder.chmod(0o777)
    code = """
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with turn():
            step(200)
        torch_pool.guard(device).configure(priority=1)
        step(240)
    result = [str(each.message) for each in heard]
    """
    (message,) = tenant("pass").run(code)
    assert "runs alone" in message
    assert list(shared_folder.iterdir()) == []
