"""Turns a PyTorch memory snapshot into a trace: `python snapshot_reader.py [DEVICE]`.

It reads the pickle from standard input. It prints one line of JSON and then the trace, or the cause
of a failure on standard error. A pickle can ask for any amount of memory, time or stack even with
no code in it, so this runs as a process of its own, under limits, and imports nothing of ours.
"""

import bisect
import io
import json
import pickle
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

# Exit statuses. Python itself uses 1 for an uncaught exception, and 2 for a missing script.
REFUSED = 3
TOO_COSTLY = 4

_MEMORY_PER_BYTE = 64
_BYTES_PER_SECOND = 2 << 20
_GROWTH = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

Entry = dict[str, Any]


class SnapshotError(ValueError):
    """The file is no snapshot that can be replayed. The message says why."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(
            f"it refers to {f'{module}.{name}'[:80]!r}, but a memory snapshot holds only plain data"
        )


def load(data: bytes) -> object:
    try:
        return _PlainData(io.BytesIO(data)).load()
    except SnapshotError:
        raise
    except Exception as error:
        raise SnapshotError(f"the pickle is damaged or cut short ({error!r:.120})") from None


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
                self.live[start] = _Block(requested, _number(segment, "stream", default=0))
            start += _number(block, "size")

    def undo(self, entry: Entry, action: str) -> None:
        block = _Block(_number(entry, "size"), _number(entry, "stream", default=0))
        if action == "oom":
            if not self.allocated_later and self.failed is None:
                self.failed = block.size
                self.events += [("f", block), ("a", block)]
            return
        address = _number(entry, "addr")
        if action in _GROWTH:
            self.held -= _GROWTH[action] * block.size
            self.peak_held = max(self.peak_held, self.held)
            if _GROWTH[action] > 0 and self._leave_private(address, address + block.size):
                self.events.append(("a", block))
        elif action == "alloc":
            self.allocated_later = True
            if self._private_around(address) is not None:
                return
            if address not in self.live:  # Its free was left out of the history.
                self.events.append(("f", block))
            self.events.append(("a", self.live.pop(address, block)))
        # A free has two entries, requested and completed. Walking backwards meets the completed
        # one first and uses it, because the memory could not be reused before then.
        elif address not in self.live and self._private_around(address) is None:
            self.live[address] = block
            self.events.append(("f", block))

    def lines(self) -> Iterator[str]:
        pools = [_Block(end - start, 0) for start, end in self.private]
        first = [("a", block) for block in [*pools, *(self.live[at] for at in sorted(self.live))]]
        made = 0
        for kind, block in [*first, *reversed(self.events)]:
            if kind == "a":
                block.number, made = made, made + 1
                yield f"a {block.size} {block.stream}\n"
            else:
                yield f"f {block.number}\n"

    def _private_around(self, address: int) -> int | None:
        at = bisect.bisect(self.private, (address, 1 << 65)) - 1
        return at if at >= 0 and address < self.private[at][1] else None

    def _leave_private(self, start: int, end: int) -> bool:
        if (at := self._private_around(start)) is None:
            return False
        low, high = self.private[at]
        self.private[at : at + 1] = [(a, b) for a, b in ((low, start), (end, high)) if a < b]
        return True


def convert(snapshot: object, device: int | None) -> tuple[dict[str, Any], str]:
    """What the snapshot says of its job, and its trace. By default, of the fullest device."""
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
    return facts, "".join(rewind.lines())


def _lower_limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))


def _main() -> None:
    data = sys.stdin.buffer.read()
    _lower_limit(resource.RLIMIT_AS, (512 << 20) + _MEMORY_PER_BYTE * len(data))
    _lower_limit(resource.RLIMIT_CPU, 3 + len(data) // _BYTES_PER_SECOND)
    _lower_limit(resource.RLIMIT_CORE, 0)
    try:
        facts, trace = convert(load(data), int(sys.argv[1]) if sys.argv[1:] else None)
    except SnapshotError as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    except (MemoryError, RecursionError):
        sys.exit(TOO_COSTLY)
    sys.stdout.write(f"{json.dumps(facts)}\n{trace}")


if __name__ == "__main__":
    _main()
