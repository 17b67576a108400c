import json
import sys

import pytest
import torch
from support import GIB, python, run

TRAIN = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for rows in (9000, 500, 30000, 12000):
    model(torch.randn(rows, 1024, device="cuda")).sum().backward()
    optimizer.step()
stats = torch.cuda.memory_stats()
print(stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"])
"""


def replayed(path):
    command = [sys.executable, "-m", "torch_pool", "replay", path, "--simulate", "--json"]
    return json.loads(run(*command, env={"CUDA_VISIBLE_DEVICES": ""}).stdout)


def test_a_recorded_job_replays_to_its_own_peaks(tmp_path):
    env = {"TORCH_POOL": f"trace={tmp_path}/job.trace", "RANK": "3"}
    live, held = map(int, python("import torch_pool" + TRAIN, env=env).stdout.split())
    report = replayed(tmp_path / "job.rank3.trace")
    assert (report["peak_live_bytes"], report["peak_reserved_bytes"]) == (live, held)
    assert (len(report["driver_calls_by_step"]), report["cut_short"]) == (4, False)


@pytest.mark.parametrize(
    ("options", "entries"), [("", 10**6), ("expandable_segments:True", 10**6), ("", 300)]
)
def test_a_snapshot_of_the_stock_allocator(tmp_path, options, entries):
    code = f"import torch; torch.cuda.memory._record_memory_history(max_entries={entries})"
    code += TRAIN + "torch.cuda.memory._dump_snapshot(sys.argv[1])"
    result = python(code, tmp_path / "job.pickle", env={"PYTORCH_CUDA_ALLOC_CONF": options})
    live, held = map(int, result.stdout.split())
    report = replayed(tmp_path / "job.pickle")
    assert (report["peak_live_bytes"], report["snapshot"]["peak_reserved_bytes"]) == (live, held)
    assert (report["snapshot"]["blocks_before_history"] > 0) == (entries == 300)
    assert live <= report["smallest_capacity_bytes"] <= report["peak_reserved_bytes"]


def test_a_snapshot_that_ends_in_an_error(tmp_path):
    torch.cuda.memory._record_memory_history(clear_history=True)
    _kept = torch.empty(GIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(200 * GIB, dtype=torch.uint8, device="cuda")
    torch.cuda.memory._dump_snapshot(tmp_path / "job.pickle")
    torch.cuda.memory._record_memory_history(None)
    report = replayed(tmp_path / "job.pickle")
    assert report["snapshot"]["failed_request_bytes"] == 200 * GIB
    assert 201 * GIB <= report["smallest_capacity_bytes"] < 201.2 * GIB
