"""Unchanged jobs whose tensors do not fit together, on a GPU and on the simulated device.

Each place gives `servers`, which starts that many jobs with `TENSORS` in room for 32 units.
"""

from jobs import at_once

TENSORS = """
import os, random, threading, time, warnings

ONE = torch.ones((), dtype=torch.int32, device=where)

def load(units):
    return [torch.zeros(UNIT // 4, dtype=torch.int32, device=where) for _ in range(units)]

def add(tensors):
    for each in tensors:
        each.add_(ONE)

def values(tensors):
    return {end.item() for each in tensors for end in each.aminmax()}

def held():
    return torch_pool.stats(device).held_bytes // UNIT

def spare():
    stats = torch_pool.guard(device).stats()
    return (stats.device_free_bytes - stats.headroom_bytes) / UNIT

class Counter(threading.Thread):
    "It adds to the tensors now and then, with no allocation."

    def __init__(self, tensors, pause):
        super().__init__(daemon=True)
        self.tensors, self.pause, self.count, self.goes_on = tensors, pause, 0, True
        self.start()

    def run(self):
        while self.goes_on:
            add(self.tensors)
            self.count += 1
            time.sleep(random.random() * self.pause)

    def has_lost_nothing(self):
        self.goes_on = False
        self.join()
        return values(self.tensors) == {self.count}
"""


def test_idle_servers_take_turns_and_give_only_what_is_lacking(servers):
    first, second = pair = servers(2)
    at_once(pair, "weights = load(20)")
    for round_number in (1, 2, 3):
        for job, other in [(first, second), (second, first)]:
            assert job.run("add(weights[:1]); result = held()") >= 20
            assert 0 < other.run("result = held()") <= 12
            assert job.run("result = spare()") <= 4
        expected = ({round_number}, {0})
        assert first.run("result = values(weights[:1]), values(weights[1:])") == expected


def test_a_write_of_one_element_is_not_lost_to_a_kept_copy(servers):
    pair = servers(2)
    at_once(pair, "weights = load(20)")
    for count in range(4):
        for job in pair:
            code = f"""
            result = [each.max().item() for each in weights]
            for each in weights:
                each[77_777] = {count + 1}
            """
            assert job.run(code) == [count] * 20


def test_a_background_thread_loses_no_write(servers):
    notebook, other = servers(2)
    notebook.run("counter = Counter(load(20), pause=0.4)")
    other.run("weights = load(20)")
    for _ in range(4):
        other.run("add(weights); time.sleep(0.2)")
    assert other.run("result = values(weights)") == {4}
    assert notebook.run("result = torch_pool.stats(device).host_bytes") > 0
    assert notebook.run("result = counter.has_lost_nothing()")


def test_a_job_that_never_pauses_or_allocates_makes_way_in_the_end(servers):
    busy, other = servers(2)
    busy.run("weights = load(20); counter = Counter([weights[0][:1]], pause=0)")
    assert other.run("result = values(load(20))") == {0}
    assert busy.run("result = counter.has_lost_nothing()")


def test_a_server_that_has_just_loaded_makes_way_within_a_short_timeout(servers):
    server, other = servers(2)
    other.run("torch_pool.guard(device).configure(oom_timeout=1)")
    server.run(
        "torch_pool.guard(device).configure(offload='8GiB'); weights = load(20); add(weights)"
    )
    assert other.run("result = values(load(20))") == {0}
    assert server.run("result = values(weights)") == {1}


def test_with_offload_a_job_runs_in_what_it_gets(servers):
    server, other = servers(2)
    server.run("""
    warnings.simplefilter("ignore")
    torch_pool.guard(device).configure(offload="8GiB", oom_timeout="inf")
    weights = load(20)
    """)
    other.run("kept = load(20); block = torch_pool.turn(device); block.__enter__()")
    code = """
    for _ in range(3):
        add(weights)
        made = [each + 1 for each in weights[:2]]
    result = values(weights), values(made), held() <= 12
    """
    assert server.run(code) == ({3}, {4}, True)
