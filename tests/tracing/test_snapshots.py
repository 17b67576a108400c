"""Replaying PyTorch's snapshots. tests/gpu/tracing/test_traces.py does it with real ones."""

import bz2
import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile

import pytest
import torch
from support import GIB

from torch_pool._cli import main
from torch_pool._tracing import snapshot_reader

BASE = 1 << 40


def segment(start, *blocks, **more):
    """Sizes are in GiB. A negative one is a free block."""
    states = {True: "active_allocated", False: "inactive"}
    return {
        "device": 0,
        "address": BASE + start * GIB,
        "total_size": sum(map(abs, blocks)) * GIB,
        "stream": 0,
        "blocks": [{"size": abs(size) * GIB, "state": states[size > 0]} for size in blocks],
    } | more


def entry(action, start, size):
    return {"action": action, "addr": BASE + start * GIB, "size": size * GIB, "stream": 0}


HISTORY = [
    entry("segment_alloc", 0, 10),
    entry("alloc", 0, 10),
    entry("free_requested", 0, 10),
    entry("free_completed", 0, 10),
    entry("alloc", 0, 1),
    entry("segment_alloc", 20, 12),
    entry("alloc", 20, 12),
    entry("free_requested", 20, 12),
    entry("free_completed", 20, 12),
    entry("segment_free", 20, 12),
    {"action": "snapshot", "addr": 0, "size": 0, "stream": 0},
]
SNAPSHOT = {"segments": [segment(0, 1, -9)], "device_traces": [HISTORY]}


@pytest.fixture
def replay(tmp_path, capsys):
    """Returns what the command printed, as an object if it is one."""

    def call(snapshot, *options):
        path = tmp_path / "snapshot.pickle"
        path.write_bytes(snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot))
        status = main(["replay", str(path), *(options or ["--json"])])
        output = capsys.readouterr()
        text = output.out if status == 0 else output.err
        return json.loads(text) if text.startswith("{") else text

    return call


def test_the_three_answers(replay):
    report = replay(SNAPSHOT)
    assert report["snapshot"]["peak_reserved_bytes"] == 22 * GIB
    assert report["peak_live_bytes"] == report["smallest_capacity_bytes"] == 13 * GIB
    assert 13 * GIB <= report["peak_reserved_bytes"] < 13.1 * GIB
    assert replay(gzip.compress(pickle.dumps(SNAPSHOT, protocol=2))) == report
    text = replay(SNAPSHOT, "--capacity", "12GiB")
    first, *_ = text.splitlines()
    assert "needs 13.00 GiB (simulated), and does not fit on a simulated device of 12.00" in first
    assert "The job held 22.00 GiB" in text


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def saved_by_torch(content, **options):
    torch.save(content, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


PICKLED = pickle.dumps(SNAPSHOT)
SAVED = {
    "protocol 0": pickle.dumps(SNAPSHOT, protocol=0),
    "protocol 1": pickle.dumps(SNAPSHOT, protocol=1),
    "JSON": json.dumps(SNAPSHOT).encode(),
    "JSON from PowerShell": ("\r\n" + json.dumps(SNAPSHOT, indent=2)).encode("utf-16"),
    "JSON with a mark": json.dumps(SNAPSHOT).encode("utf-8-sig"),
    "JSON in one long line": json.dumps(SNAPSHOT | {"note": "x" * 9_000_000}).encode(),
    "torch.save": saved_by_torch(SNAPSHOT),
    "old torch.save": saved_by_torch(SNAPSHOT, _use_new_zipfile_serialization=False),
    "bzip2": bz2.compress(PICKLED),
    "zip": zipped({"job/": b"", "job/s.pickle": PICKLED}),
    "zip from macOS": zipped({"s.pickle": PICKLED, "__MACOSX/._s.pickle": b"", ".DS_Store": b""}),
    "tar": tarred({"./s.pickle": PICKLED}),
    "torch.save in tar.gz": tarred({"s.pt": saved_by_torch(SNAPSHOT)}, "gz"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_snapshot_reads_the_same_however_it_was_saved(replay, way):
    assert replay(SAVED[way]) == replay(SNAPSHOT)


UNREADABLE = {
    "2 files, such as 'rank0' and 'rank1'": tarred({"rank0": PICKLED, "rank1": PICKLED}),
    "an archive with no file": zipped({}),
    "cannot be read": SAVED["zip"][:-30],
    "unexpected end of data": SAVED["tar"][:600],
    "the JSON is damaged": SAVED["JSON"][:-30],
    "Is it a checkpoint?": saved_by_torch({"weight": torch.ones(3)}),
    "zstd; unpack it first": b"\x28\xb5\x2f\xfd" + PICKLED,
    "a web page": b"\n<!DOCTYPE html>",
    "packed more than 4 times": gzip.compress(zipped({"s": SAVED["torch.save in tar.gz"]})),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_file_that_cannot_be_unpacked_names_the_cause(replay, cause):
    assert cause in replay(UNREADABLE[cause])


@pytest.mark.parametrize(("lost", "live"), [(2, 13), (5, 13), (7, 13), (8, 13), (9, 1), (11, 1)])
def test_a_history_that_has_wrapped(replay, lost, live):
    snapshot = SNAPSHOT | {"device_traces": [HISTORY[lost:]]}
    assert replay(snapshot)["peak_live_bytes"] == live * GIB
    assert ("no history" if lost == 11 else "wrapped") in replay(snapshot, "--simulate")


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_a_history_that_skips_an_action(replay, skipped):
    history = [each for each in HISTORY if each["action"] != skipped]
    assert replay(SNAPSHOT | {"device_traces": [history]})["peak_live_bytes"] == 13 * GIB


def test_only_a_last_failed_request_counts(replay):
    oom = {"action": "oom", "size": 100 * GIB, "stream": 0, "device_free": 5}
    ended = SNAPSHOT | {"device_traces": [[*HISTORY[:7], oom, *HISTORY[7:]]]}
    report = replay(ended)
    assert (report["fits"], report["smallest_capacity_bytes"]) == (True, 113 * GIB)
    first, rest = replay(ended, "--simulate").split("\n", 1)
    assert all(part in first for part in ("needs at least 113.00 GiB", "device of 226.00 GiB"))
    assert " fits " not in first
    assert "ran out of memory asking for 100.00 GiB" in rest
    survived = replay(SNAPSHOT | {"device_traces": [[oom, *HISTORY]]})
    assert survived["snapshot"]["failed_request_bytes"] is None


def test_a_graphs_pool_counts_whole_from_when_it_was_made(replay):
    graph = [entry("segment_alloc", 50, 20), entry("alloc", 50, 3), entry("free_completed", 50, 3)]
    segments = [*SNAPSHOT["segments"], segment(50, -20, segment_pool_id=(1, 0))]
    report = replay({"segments": segments, "device_traces": [HISTORY + graph]})
    assert report["peak_live_bytes"] == 21 * GIB


def test_the_fullest_gpu_is_the_default(replay):
    segments = [segment(0, 1), segment(10, 2, device=3)]
    assert replay(segments)["snapshot"]["device"] == 3
    assert replay(segments, "--json", "--device", "0")["peak_live_bytes"] == GIB
    assert "nothing on GPU 1; it has [0, 3]" in replay(segments, "--device", "1")


def test_code_in_a_pickle_is_never_run(replay, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "holds only plain data" in replay({"segments": [Payload()]})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"weights": 1}, "not a PyTorch memory snapshot"),
        ({"segments": []}, "no memory and no history"),
        ([segment(0, 1, address="high")], "'address' is missing, or is no size"),
        (pickle.dumps(SNAPSHOT)[:-30], "damaged or cut short"),
        (b"\x80\x04N" + b"r\xff\xff\xff\x7f.", "damaged"),
        (b"\x80\x04}N" + b"2\x86" * 200 + b"Ns.", "far more time or memory"),
    ],
    ids=["other data", "empty", "wrong type", "cut", "huge memo", "endless hash"],
)
def test_a_bad_snapshot_names_the_cause(replay, content, cause):
    assert cause in replay(content)


@pytest.mark.parametrize("crash", ["import os; os.abort()", "raise KeyError"])
def test_a_crash_of_the_reader_is_not_blamed_on_the_file(replay, monkeypatch, tmp_path, crash):
    no_core_file = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    (tmp_path / "reader.py").write_text(f"{no_core_file}\n{crash}")
    monkeypatch.setattr(snapshot_reader, "__file__", str(tmp_path / "reader.py"))
    assert "the snapshot reader crashed" in replay(SNAPSHOT)
