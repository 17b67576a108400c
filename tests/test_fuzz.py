"""Whatever a reader is given, it accepts it or raises its one kind of error.

TORCH_POOL_FUZZ_EXAMPLES runs more.
"""

import gzip
import lzma
import os
import pickle

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import GIB

import torch_pool
from torch_pool._cli.replay import Conditions
from torch_pool._core.settings import _PARSERS, parse_assignments
from torch_pool._loader.extension import native
from torch_pool._tracing import jobs, snapshot_reader

fuzz = settings(
    max_examples=int(os.environ.get("TORCH_POOL_FUZZ_EXAMPLES", "200")),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)

numbers = st.one_of(st.integers(0, 3), st.integers(0, GIB), st.integers(-1, 1 << 65))
lines = st.one_of(
    st.builds("a {} {}".format, st.integers(0, GIB // 8), st.integers(0, 3)),
    st.builds("{} {} {}".format, st.sampled_from("afus#"), numbers, numbers | st.just("")),
    st.sampled_from(
        [
            "s",
            "e",
            "# torch_pool trace, version 2",
            "f 0",
            "f 1",
            "u 1 2",
            "# torch_pool trace, version 1, recorded",
        ]
    ),
)


@st.composite
def damaged(draw, whole):
    data = bytearray(draw(whole))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


texts = damaged(st.lists(lines, max_size=12).map(lambda each: "\n".join(each).encode()))


@fuzz
@given(texts | damaged(texts.map(gzip.compress)) | damaged(texts.map(lzma.compress)))
def test_traces(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    try:
        job = jobs.load(str(tmp_path / "trace"))
    except ValueError as error:
        message = str(error)
    else:
        result = Conditions(lag=2).play(job, portrays=True)
        assert result.out_of_memory or result.events == len(job.trace)
        return
    assert message.startswith(str(tmp_path))


def entries(**fields):
    anything = st.recursive(st.none() | numbers | st.text(max_size=2), st.lists, max_leaves=3)
    loose = {name: kind | anything for name, kind in fields.items()}
    whole = st.fixed_dictionaries(fields)
    return st.lists(whole, max_size=8) | st.lists(st.fixed_dictionaries({}, optional=loose))


small = st.integers(0, 6)
actions = "alloc free_requested free_completed oom segment_alloc segment_map segment_unmap"
segments = entries(
    device=st.integers(0, 1),
    address=small,
    total_size=small,
    segment_pool_id=st.sampled_from([(0, 0), (1, 0)]),
    blocks=entries(size=small, state=st.sampled_from(["inactive", "active_allocated"])),
)
history = entries(action=st.sampled_from(actions.split()), addr=small, size=small, stream=small)
snapshots = st.fixed_dictionaries({"segments": segments, "device_traces": st.lists(history)})


@fuzz
@given(snapshots)
def test_a_snapshot_that_converts_gives_a_sound_trace(snapshot):
    try:
        _, text, _ = snapshot_reader.convert(snapshot, None)
    except snapshot_reader.SnapshotError:
        return
    try:
        outcome = f"{len(native().Trace(text))} events"
    except torch_pool.Error as error:
        outcome = str(error)
    assert outcome.endswith((f"{len(text.splitlines())} events", "no allocations", "too large"))


@settings(fuzz, max_examples=fuzz.max_examples // 4)
@given(damaged(snapshots.map(pickle.dumps)))
def test_damaged_pickles(tmp_path, data):
    (tmp_path / "snapshot").write_bytes(data)
    try:
        outcome = str(len(jobs.load(str(tmp_path / "snapshot")).trace))
    except ValueError as error:
        outcome = str(error)
    assert "reader crashed" not in outcome


values = st.from_regex(
    r"-?[\d._]{0,6}(e-?\d{1,4})? ?(%|[kmgt]i?b?|ms|min)?|on|off|auto|inf", fullmatch=True
)
names = st.sampled_from(sorted(_PARSERS.keys() - {"trace"}))


@fuzz
@given(st.lists(st.builds("{}={}".format, names, values | st.text()) | st.text(), max_size=3))
def test_settings(assignments):
    device = torch_pool.SimulatedDevice("1GiB")
    try:
        parsed = parse_assignments(assignments)
    except ValueError:
        return
    device._device.configure(parsed)
    budget = parsed.get("budget")
    assert torch_pool.guard(device).budget == (budget and budget.of(GIB))
