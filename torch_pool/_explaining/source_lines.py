"""A snapshot's live bytes by the line of source that allocated them."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch_pool._tracing.jobs import Snapshot
from torch_pool._tracing.snapshot_reader import FAILED, Origin

# A history has no steps, so it is cut into so many equal stretches.
_STRETCHES = 5
# A line keeps growing if its slowest stretch has this share of the speed of its fastest.
_STEADY = 0.3

_Change = tuple[Origin, int]


@dataclass(frozen=True)
class Share:
    origin: Origin
    bytes: int
    blocks: int


class SourceLines:
    def __init__(self, snapshot: Snapshot) -> None:
        changes = list(_changes(snapshot))
        self._changes = [change for change in changes if change[0] != FAILED]
        self._before_history: int = snapshot.facts["blocks_before_history"]

    def at_peak(self) -> list[Share]:
        totals = [0, *itertools.accumulate(size for _, size in self._changes)]
        return _shares(self._changes[: totals.index(max(totals))])

    def growing(self) -> list[Share]:
        """The lines whose least live bytes rose in each stretch, and what they added in all."""
        before, history = (
            self._changes[: self._before_history],
            self._changes[self._before_history :],
        )
        live = Counter({share.origin: share.bytes for share in _shares(before)})
        cuts = [len(history) * number // _STRETCHES for number in range(_STRETCHES + 1)]
        floors = []
        for start, end in itertools.pairwise(cuts):
            # What the layers of one forward pass keep rises steadily too, but is no leak.
            if all(origin.in_model for origin, size in history[start:end] if size > 0):
                return []
            floors.append(floor := live.copy())
            for origin, size in history[start:end]:
                live[origin] += size
                floor[origin] = min(floor[origin], live[origin])
        return [share for share in _shares(history) if _rises([f[share.origin] for f in floors])]


def _rises(floors: list[int]) -> bool:
    first, *later = (after - before for before, after in itertools.pairwise(floors))
    # The first stretch has the job's start in it, so its speed says nothing.
    return min(first, *later) > 0 and min(later) >= _STEADY * max(later)


def _changes(snapshot: Snapshot) -> Iterator[_Change]:
    sizes: list[int] = []
    for line in snapshot.trace.splitlines():
        kind, number, *_ = line.split()
        if kind == "a":
            yield snapshot.origins[len(sizes)], int(number)
            sizes.append(int(number))
        else:
            yield snapshot.origins[int(number)], -sizes[int(number)]


def _shares(changes: list[_Change]) -> list[Share]:
    """What they leave live, largest first."""
    sizes: Counter[Origin] = Counter()
    blocks: Counter[Origin] = Counter()
    for origin, size in changes:
        sizes[origin] += size
        blocks[origin] += (size > 0) - (size < 0)
    return [Share(origin, size, blocks[origin]) for origin, size in sizes.most_common() if size > 0]
