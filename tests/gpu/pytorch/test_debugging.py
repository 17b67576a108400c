import pickle
import time

import pytest
import torch
from gpu_support import gibibytes, mebibytes, program
from support import GIB, MIB
from torch.cuda import _memory_viz, memory

import torch_pool


@pytest.fixture
def history():
    memory._record_memory_history(stacks="python")
    yield lambda: memory._snapshot()["device_traces"][0]
    memory._record_memory_history(None)


def make_the_marked_tensor():
    return torch.empty(5_000_001, dtype=torch.uint8, device="cuda")


def test_a_dumped_snapshot_agrees_with_the_statistics_and_can_be_plotted(history, tmp_path):
    kept = [mebibytes(48) for _ in range(10)][::2]
    kept += [mebibytes(300), make_the_marked_tensor(), mebibytes(0.1)]
    with torch_pool.plain_memory(), torch.cuda.stream(torch.cuda.Stream()):
        kept.append(mebibytes(3))
    memory._dump_snapshot(str(tmp_path / "snapshot.pickle"))
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    segments = snapshot["segments"]
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()
    (block,) = (b for s in segments for b in s["blocks"] if b["requested_size"] == 5_000_001)
    assert block["frames"][0]["name"] == "make_the_marked_tensor"
    trace = snapshot["device_traces"][0]
    assert {"segment_map", "segment_unmap", "segment_alloc"} <= {e["action"] for e in trace}
    assert abs(trace[-1]["time_us"] / 1e6 - time.time()) < 60
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "entries" in _memory_viz.trace(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)
    assert "<html>" in _memory_viz.segment_plot(snapshot)


def test_history_options(history):
    memory._record_memory_history(
        max_entries=2, skip_actions=["free_requested"], clear_history=True
    )
    memory._set_memory_metadata("phase two")
    make_the_marked_tensor()
    memory._set_memory_metadata("")
    found = [(entry["action"], entry["size"], entry["user_metadata"]) for entry in history()]
    assert found == [("alloc", 5_000_001, "phase two"), ("free_completed", 5_000_001, "phase two")]


def test_an_observer_may_take_a_snapshot(history):
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *arguments: seen.append((arguments, history()[-1:]))
    )
    with pytest.raises(torch.OutOfMemoryError):
        gibibytes(4096)
    (((device, requested, total, free), (entry,)),) = seen
    assert (device, requested, entry["action"]) == (0, 4096 * GIB, "oom")
    assert entry["device_free"] == free < total


def test_the_profiler_shows_allocations():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        mebibytes(24)
    usage = {event.key: event.device_memory_usage for event in profile.key_averages()}
    assert (usage["aten::empty"], usage["[memory]"]) == (24 * MIB, -24 * MIB)


def test_the_stream_sanitizer_hears_of_allocations():
    assert program("sanitizer.py").stdout == "True\n"
