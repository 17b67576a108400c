"""Turns a PyTorch memory snapshot into a trace: `python snapshot_reader.py [DEVICE]`.

It reads the pickle or JSON from standard input. It prints a line of JSON with facts about the job,
one with the origin of each allocation, and the trace; or the cause of a failure on standard error.
A pickle can ask for any amount of memory, time or stack even with no code in it, so this runs as a
process of its own, under limits, and imports nothing of ours.
"""

import bisect
import functools
import io
import json
import pickle
import re
import resource
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

# Exit statuses. Python itself uses 1 for an uncaught exception, and 2 for a missing script.
REFUSED = 3
TOO_COSTLY = 4

_MEMORY_PER_BYTE = 64
_BYTES_PER_SECOND = 2 << 20
_GROWTH = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

_START_OF_TORCH_SAVE = 0x1950A86A20F9469CFC6C  # In its old format, which is no zip file.
_PYTHON = re.compile(r"\.py$|^<(ipython|stdin|python-input|string)")
_PYTORCH = re.compile(r"[/\\](torch|torch_pool|torchinductor_\w*)[/\\]")
_LIBRARY = re.compile(r"[/\\]((site|dist)-packages|lib(64)?[/\\]python3[.\dt]*)[/\\]")

Entry = dict[str, Any]


class Origin(NamedTuple):
    """A line of source. Without a file, `function` says why there is none."""

    file: str | None
    line: int | None
    function: str
    in_model: bool = False  # Whether an `nn.Module` was being called.


FAILED = Origin(None, None, "the request that failed")
_NO_STACK = Origin(None, None, "code with no Python stack, such as the backward pass")
_EARLIER = Origin(None, None, "code that ran before the history began")
_PRIVATE = Origin(None, None, "the pools of CUDA graphs and MemPools")


class SnapshotError(ValueError):
    """The file is no snapshot that can be replayed. The message says why."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(
            f"it refers to {f'{module}.{name}'[:80]!r}, but a memory snapshot holds only plain"
            " data. Is it a checkpoint? torch.cuda.memory._dump_snapshot() saves a snapshot"
        )


def load(data: bytes) -> object:
    is_pickle, file = data[:1] in b"\x80(}]", io.BytesIO(data)
    try:
        loaded = _PlainData(file).load() if is_pickle else json.loads(data)
        if loaded == _START_OF_TORCH_SAVE:  # A version and a note of the machine follow it.
            *_, loaded = (_PlainData(file).load() for _ in range(3))
        return loaded
    except SnapshotError:
        raise
    except Exception as error:
        kind = "pickle" if is_pickle else "JSON"
        raise SnapshotError(f"the {kind} is damaged or cut short ({error!s:.120})") from None


@functools.cache
def _nearness(file: str) -> int:
    """3 for the user's own code, 2 for a library, 1 for PyTorch, and 0 for what is not Python."""
    if not _PYTHON.search(file):
        return 0
    return 1 if _PYTORCH.search(file) else 2 if _LIBRARY.search(file) else 3


def _origin(entry: Entry, otherwise: Origin) -> Origin:
    """The innermost of the frames that are nearest to the user."""
    frames = entry.get("frames")
    frames = [f for f in frames if isinstance(f, dict)] if isinstance(frames, list | tuple) else []
    origin, nearest = otherwise, 0
    for frame in frames:
        file = frame.get("filename")
        if isinstance(file, str) and (nearness := _nearness(file)) > nearest:
            line, name = frame.get("line"), frame.get("name")
            is_sane = type(line) is int and abs(line) < 1 << 32 and isinstance(name, str)
            origin = Origin(file, line, name) if is_sane else Origin(file, 0, "?")
            if (nearest := nearness) == 3:
                break
    return origin._replace(in_model=any(frame.get("name") == "_call_impl" for frame in frames))


def _number(entry: Entry, *keys: str, default: int | None = None) -> int:
    """The value of the first of `keys` that the entry has."""
    value = next((entry[key] for key in keys if key in entry), default)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise SnapshotError(f"an entry's {keys[0]!r} is missing, or is no size or address")
    return value


def _entries(value: object, name: str) -> list[Entry]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, dict) for each in value):
        raise SnapshotError(f"it is not a PyTorch memory snapshot: {name!r} is no list of entries")
    return list(value)


@dataclass
class _Block:
    size: int
    stream: int
    origin: Origin = _EARLIER
    number: int = -1


@dataclass
class _Rewind:
    """Walks from the snapshot's final state back through its history, which may have wrapped."""

    held: int = 0
    peak_held: int = 0
    live: dict[int, _Block] = field(default_factory=dict)
    private: list[tuple[int, int]] = field(default_factory=list)  # Sorted starts and ends.
    events: list[tuple[str, _Block]] = field(default_factory=list)  # Newest first.
    failed: int | None = None
    allocated_later: bool = False

    def add_segment(self, segment: Entry) -> None:
        start, size = _number(segment, "address"), _number(segment, "total_size")
        self.peak_held = self.held = self.held + size
        # A graph's replay may write to the free blocks of its pool, so they count as live.
        if segment.get("segment_pool_id") not in (None, (0, 0), [0, 0]):
            bisect.insort(self.private, (start, start + size))
            return
        for block in _entries(segment.get("blocks"), "blocks"):
            if block.get("state") != "inactive":
                requested = _number(block, "requested_size", "size") or _number(block, "size")
                stream = _number(segment, "stream", default=0)
                self.live[start] = _Block(requested, stream, _origin(block, _EARLIER))
            start += _number(block, "size")

    def undo(self, entry: Entry, action: str) -> None:
        block = _Block(_number(entry, "size"), _number(entry, "stream", default=0))
        if action == "oom":
            if not self.allocated_later and self.failed is None:
                self.failed, block.origin = block.size, FAILED
                self.events += [("f", block), ("a", block)]
            return
        address = _number(entry, "addr")
        if action in _GROWTH:
            self.held -= _GROWTH[action] * block.size
            self.peak_held = max(self.peak_held, self.held)
            if _GROWTH[action] > 0 and self._leave_private(address, address + block.size):
                block.origin = _PRIVATE
                self.events.append(("a", block))
        elif action == "alloc":
            self.allocated_later = True
            if self._private_around(address) is not None:
                return
            if address not in self.live:  # Its free was left out of the history.
                self.events.append(("f", block))
            block = self.live.pop(address, block)
            block.origin = _origin(entry, _NO_STACK)
            self.events.append(("a", block))
        # A free has two entries, requested and completed. Walking backwards meets the completed
        # one first and uses it, because the memory could not be reused before then.
        elif address not in self.live and self._private_around(address) is None:
            self.live[address] = block
            self.events.append(("f", block))

    def trace(self) -> tuple[str, list[Origin]]:
        """Its text, and the origin of each allocation."""
        pools = [_Block(end - start, 0, _PRIVATE) for start, end in self.private]
        first = [("a", block) for block in [*pools, *(self.live[at] for at in sorted(self.live))]]
        lines: list[str] = []
        origins: list[Origin] = []
        for kind, block in [*first, *reversed(self.events)]:
            if kind == "a":
                block.number = len(origins)
                origins.append(block.origin)
                lines.append(f"a {block.size} {block.stream}\n")
            else:
                lines.append(f"f {block.number}\n")
        return "".join(lines), origins

    def _private_around(self, address: int) -> int | None:
        at = bisect.bisect(self.private, (address, 1 << 65)) - 1
        return at if at >= 0 and address < self.private[at][1] else None

    def _leave_private(self, start: int, end: int) -> bool:
        if (at := self._private_around(start)) is None:
            return False
        low, high = self.private[at]
        self.private[at : at + 1] = [(a, b) for a, b in ((low, start), (end, high)) if a < b]
        return True


def convert(snapshot: object, device: int | None) -> tuple[dict[str, Any], str, list[Origin]]:
    """Facts about the job, its trace and the origins. By default, of the fullest device."""
    if not isinstance(snapshot, dict):  # As `torch.cuda.memory_snapshot()` returns it.
        snapshot = {"segments": snapshot}
    segments = _entries(snapshot.get("segments"), "segments")
    traces = snapshot.get("device_traces") or []
    if not isinstance(traces, list | tuple):
        raise SnapshotError("it is not a PyTorch memory snapshot: 'device_traces' is no list")
    held = {index: 0 for index, trace in enumerate(traces) if trace}
    for segment in segments:
        index = _number(segment, "device", default=0)
        held[index] = held.get(index, 0) + _number(segment, "total_size")
    if not held:
        raise SnapshotError("the snapshot has no memory and no history")
    device = max(held, key=lambda index: held[index]) if device is None else device
    if device not in held:
        raise SnapshotError(f"the snapshot has nothing on GPU {device}; it has {sorted(held)}")
    history = _entries(traces[device] if device < len(traces) else [], "device_traces")

    rewind = _Rewind()
    for segment in segments:
        if segment.get("device", 0) == device:
            rewind.add_segment(segment)
    actions = ("alloc", "free", "free_requested", "free_completed", "oom", *_GROWTH)
    for entry in reversed(history):
        if (action := entry.get("action")) in actions:
            rewind.undo(entry, action)
    facts = {
        "device": device,
        "devices": sorted(held),
        "history_entries": len(history),
        "blocks_before_history": len(rewind.live),
        "peak_reserved_bytes": rewind.peak_held,
        "failed_request_bytes": rewind.failed,
    }
    return facts, *rewind.trace()


def _lower_limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))


def _main() -> None:
    data = sys.stdin.buffer.read()
    _lower_limit(resource.RLIMIT_AS, (512 << 20) + _MEMORY_PER_BYTE * len(data))
    _lower_limit(resource.RLIMIT_CPU, 3 + len(data) // _BYTES_PER_SECOND)
    _lower_limit(resource.RLIMIT_CORE, 0)
    try:
        facts, trace, origins = convert(load(data), int(sys.argv[1]) if sys.argv[1:] else None)
    except SnapshotError as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    except (MemoryError, RecursionError):
        sys.exit(TOO_COSTLY)
    distinct: dict[Origin, int] = {}
    numbers = [distinct.setdefault(origin, len(distinct)) for origin in origins]
    sys.stdout.write(f"{json.dumps(facts)}\n{json.dumps([list(distinct), numbers])}\n{trace}")


if __name__ == "__main__":
    _main()
