"""`explain()`, the warning about growth and `torch-pool explain`, with real GPU memory."""

import json
import sys

import pytest
import torch
from gpu_support import mebibytes, program
from planted_causes import CAUSES
from support import MIB, run

import torch_pool


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_line_names_a_planted_cause(name):
    for last in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(last, None)
    job, opening = CAUSES[name]
    assert str(job("cuda")).startswith(opening)


def test_it_names_the_workspaces_of_a_stream_for_each_request():
    square = torch.ones(64, 64, device="cuda")
    before, live = torch_pool.explain(), torch.cuda.memory_allocated()
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            (square @ square).sum().item()
    [owner] = (torch_pool.explain() - before).owners
    assert (owner.kind, owner.bytes) == ("workspace", torch.cuda.memory_allocated() - live)


def test_it_names_the_tensors_that_another_process_keeps():
    assert program("share.py", "explained", timeout=120).stdout == "shared 64 1\nvariable 8 1\n"


def test_it_accounts_for_every_byte_and_allocates_none():
    before = torch_pool.explain()
    with torch.autograd.graph.save_on_cpu():
        _loss = torch.ones(MIB, device="cuda", requires_grad=True).exp().sum()
    _tensor, raw = mebibytes(3), torch.cuda.caching_allocator_alloc(5 * MIB)
    counters = torch.cuda.memory_stats()
    after = torch_pool.explain()
    assert (
        torch.cuda.memory_stats()["allocation.all.allocated"]
        == counters["allocation.all.allocated"]
    )
    torch.cuda.caching_allocator_delete(raw)
    assert after.live_bytes == counters["requested_bytes.all.current"]
    grown = [(each.kind, each.bytes // MIB) for each in (after - before).owners[:3]]
    assert grown == [("unattributed", 5), ("graph", 4), ("variable", 3)]


def test_a_leak_is_warned_of_and_then_explained_in_the_error():
    result = program("leak.py", env={"TORCH_POOL": "budget=1GiB"}, check=False)
    assert result.stderr.count("has grown by 8.00 MiB a step") == 1
    error, answer = result.stderr.split("from torch_pool.explain():\n")
    assert "torch.OutOfMemoryError" in error
    assert answer.startswith("`history` in train(), a list of")


@pytest.mark.parametrize("job", ["growth_check_beside_a_data_loader", "replay_buffer"])
def test_the_warning_comes_without_a_search_of_the_jobs_objects(job):
    assert "Traceback" not in program("beside_threads.py", job, timeout=300).stderr


def test_the_stock_allocator_and_its_snapshot(tmp_path):
    result = program("leak.py", tmp_path / "snapshot")
    assert result.stdout.startswith("`history` in train(), a list of 200 tensors: 1.56 GiB")
    command = [sys.executable, "-m", "torch_pool", "explain", tmp_path / "snapshot", "--json"]
    report = json.loads(run(*command).stdout)
    (growing,) = report["growing"]
    assert (growing["function"], growing["bytes"]) == ("train", 1600 * MIB)
    assert report["at_peak"][0]["line"] == growing["line"]
