"""`torch-pool explain`. tests/gpu/explaining does it with a real snapshot."""

import itertools
import json
import pickle

import pytest
from support import GIB, MIB

from torch_pool._cli import main

LIBRARIES = "/opt/env/lib/python3.12/site-packages"
INSIDE = [
    {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"},
    {"filename": f"{LIBRARIES}/torch/nn/modules/linear.py", "line": 125, "name": "forward"},
    {"filename": f"{LIBRARIES}/transformers/llama.py", "line": 9, "name": "forward"},
]


def at(line, file="train.py"):
    outer = {"filename": file, "line": 99, "name": "<module>"}
    return [*INSIDE, {"filename": file, "line": line, "name": "train"}, outer]


class Job:
    """Makes a snapshot as PyTorch would, with a segment for each block."""

    def __init__(self):
        self.history, self.live = [], {}
        self.addresses = itertools.count(1 << 40, 16 * GIB)

    def alloc(self, mebibytes, frames):
        block = {"addr": next(self.addresses), "size": mebibytes * MIB, "frames": frames}
        self.history.append(block | {"action": "alloc"})
        self.live[block["addr"]] = block
        return block["addr"]

    def free(self, address):
        self.history.append(self.live.pop(address) | {"action": "free_completed", "frames": at(1)})

    def snapshot(self, lost=0):
        segments = [
            {"address": address, "total_size": block["size"], "blocks": [block]}
            for address, block in self.live.items()
        ]
        return {"segments": segments, "device_traces": [self.history[lost:]]}


def training(kept_for):
    job, kept = Job(), []
    job.alloc(300, at(10))
    for step in range(50):
        activations = [job.alloc(10 + step % 7, at(20)) for _ in range(4)]
        kept.append(job.alloc(4, at(30)))
        gradient = job.alloc(8, INSIDE[:1])
        for address in [*activations, gradient, *kept[:-kept_for]]:
            job.free(address)
        del kept[:-kept_for]
    return job


@pytest.fixture
def explain(tmp_path, capsys):
    def call(snapshot, *options):
        (tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot))
        assert main(["explain", str(tmp_path / "snapshot"), *options]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in options else text

    return call


def by_line(shares):
    return {share["line"]: (share["bytes"] // MIB, share["blocks"]) for share in shares}


def test_the_peak_and_the_growth_go_by_the_users_own_line(explain):
    snapshot = training(kept_for=100).snapshot()
    report = explain(snapshot, "--json")
    assert by_line(report["at_peak"]) == {10: (300, 1), 30: (196, 49), 20: (64, 4), None: (8, 1)}
    assert report["peak_live_bytes"] == 568 * MIB
    assert by_line(report["growing"]) == {30: (200, 50)}
    assert explain(snapshot).startswith("train.py:30 in train keeps growing: 200.00 MiB")


def in_model(line):
    call = {"filename": f"{LIBRARIES}/torch/nn/modules/module.py", "line": 7, "name": "_call_impl"}
    return [call, *at(line)]


def forward_passes(count, layers):
    """They keep all that they make."""
    job = Job()
    job.alloc(300, at(10))
    for _ in range(count):
        batch = job.alloc(1, at(15))
        for _ in range(layers):
            job.free(job.alloc(9, in_model(20)))
            job.alloc(4, in_model(21))
        job.free(batch)
    return job.snapshot()


def test_one_forward_pass_is_not_growth_but_many_are(explain):
    assert explain(forward_passes(1, 60), "--json")["growing"] == []
    opening = "What a forward pass keeps, most at train.py:21 in train: 245.00 MiB"
    assert explain(forward_passes(1, 60)).startswith(opening)
    assert explain(forward_passes(20, 3)).startswith("train.py:21 in train keeps growing")


def test_the_first_line_names_a_line_of_source_if_there_is_one(explain):
    job = Job()
    job.alloc(300, INSIDE[:1])
    job.alloc(100, at(10))
    assert explain(job.snapshot()).startswith("train.py:10 in train: 100.00 MiB")


def test_a_cache_that_levels_off_is_not_growing(explain):
    snapshot = training(kept_for=20).snapshot()
    assert explain(snapshot, "--json")["growing"] == []
    assert explain(snapshot).startswith("train.py:10 in train: 300.00 MiB of the 456.00 MiB")


def test_a_history_that_has_wrapped_keeps_the_lines_of_what_is_still_live(explain):
    report = explain(training(kept_for=100).snapshot(lost=1 + 11 * 10), "--json")
    assert by_line(report["at_peak"])[10] == (300, 1)
    assert by_line(report["growing"]) == {30: (160, 40)}


def test_the_request_that_failed_is_named_but_was_never_live(explain):
    job = training(kept_for=100)
    job.history.append({"action": "oom", "size": 50 * GIB, "frames": at(40)})
    assert explain(job.snapshot(), "--json")["peak_live_bytes"] == 568 * MIB
    assert "ran out of memory asking for 50.00 GiB" in explain(job.snapshot())


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (INSIDE, "transformers/llama.py:9 in forward"),
        (at(3, "/tmp/ipykernel_7/123.py"), "123.py:3 in train"),
        (at(3, "<ipython-input-2-ab>"), "<ipython-input-2-ab>:3"),
        (
            [{"filename": "/tmp/torchinductor_me/ab/c.py", "line": 5, "name": "call"}, *at(3)],
            "py:3",
        ),
        (at(3, "\x1b[2Jtrain.py"), "?[2Jtrain.py:3"),
        ([], "_record_memory_history()"),
        ([7, {"filename": None}, {"filename": "a.py", "line": []}], "a.py:0 in ?"),
    ],
)
def test_which_frame_names_a_block(explain, frames, words):
    job = Job()
    job.alloc(1, frames)
    assert words in explain(job.snapshot())


@pytest.mark.parametrize(
    ("name", "cause"), [("gpt2_fixed", "a trace has no lines of source"), ("lost", "no such file")]
)
def test_what_is_no_snapshot_is_refused(capsys, name, cause):
    assert main(["explain", name]) == 2
    assert cause in capsys.readouterr().err
