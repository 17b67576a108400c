"""Run the comparison: `python -m benchmarks [--rounds N] [--no-docs] [PART ...]`."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from contextlib import closing

from benchmarks.guard import caps, limits, sharing
from benchmarks.harness import allocators, forking, publish
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Tables
from benchmarks.memory import by_hand
from benchmarks.pinned import pinned
from benchmarks.pool import (
    blocks,
    misses,
    patterns,
    pause,
    scenarios,
    spill,
    stall,
    threads,
    traces,
)
from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.programs.synthetic import PATTERNS
from benchmarks.torch import (
    debugging,
    explaining,
    offloading,
    overflowing,
    recomputing,
    startup,
    wide,
)
from benchmarks.trace import alone, reading, recording
from torch_pool._core.gpus import missing_cuda

Part = Callable[[Bench], Tables]

_ORDER: list[Part] = [
    reading.run,
    explaining.run,
    traces.run,
    threads.run,
    stall.run,
    caps.run,
    alone.run,
    scenarios.run,
    limits.run,
    startup.run,
    pinned.run,
    by_hand.run,
    spill.run,
    pause.run,
    offloading.run,
    overflowing.run,
    recomputing.run,
    recording.run,
    misses.run,
    blocks.run,  # Last in the workers, because it leaves every allocator's tables large.
    sharing.run,
    patterns.run,
    wide.run,
    debugging.run,
]
# On the command line, a part has the name of its module.
_PARTS = {part.__module__.rpartition(".")[2]: part for part in _ORDER}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-docs", action="store_true", help="print the tables, and write nothing"
    )
    parser.add_argument("--docs-only", action="store_true", help="write the stored results again")
    parser.add_argument(
        "--allocators",
        type=_names_among(allocators.available()),
        metavar="A,B",
        help=f"compare only these with {allocators.CACHING}, and write nothing",
    )
    group = parser.add_argument_group("for wide and patterns")
    group.add_argument(
        "--programs",
        type=_names_among([program.name for program in (*PROGRAMS, *PATTERNS)]),
        metavar="A,B",
        help="run only these, and write nothing",
    )
    group.add_argument("--held-out", action="store_true", help="add the programs kept from tuning")
    group.add_argument(
        "--capped-rounds", type=int, metavar="N", help="run under a cap in only so many rounds"
    )
    group.add_argument(
        "--seconds", type=float, default=0.5, help="how long wide times each run (default: 0.5)"
    )
    group.add_argument(
        "--extra-rounds",
        type=int,
        default=0,
        metavar="N",
        help="let wide repeat a program up to N more times, while noise hides its result",
    )
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be above zero")
    if min(arguments.capped_rounds or 0, arguments.extra_rounds) < 0:
        parser.error("--capped-rounds and --extra-rounds cannot be below zero")
    if set(arguments.parts) - set(_PARTS) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(_PARTS)}, and there must be a round or more")
    return arguments


def _names_among(known: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if set(names) - set(known):
            raise argparse.ArgumentTypeError(f"choose among {', '.join(known)}")
        return names

    return parse


def _measure(name: str, bench: Bench, stores: bool) -> None:
    start = time.monotonic()
    for key, table in _PARTS[name](bench):
        table.machine = table.machine or bench.conditions(bench.rounds)
        table.show()
        if stores:
            publish.store(key, table)
    print(f"\n({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)


def main() -> None:
    arguments = _parse()
    forking.postpone_cuda()
    names = [] if arguments.docs_only else arguments.parts or list(_PARTS)
    needs_gpu = any(_PARTS[name] not in (reading.run, explaining.run) for name in names)
    if needs_gpu and (reason := missing_cuda()):
        print(f"The rivals need a GPU, and {reason}. These figures are simulated.")
        alone.table(simulate=True).show()
        return
    # A table that lacks some allocators or programs must not replace a whole one.
    stores = not (arguments.no_docs or arguments.allocators or arguments.programs)
    chosen = {allocators.CACHING, *(arguments.allocators or allocators.available())}
    capped_rounds = arguments.rounds if arguments.capped_rounds is None else arguments.capped_rounds
    bench = Bench(
        rounds=arguments.rounds,
        allocators=[name for name in allocators.available() if name in chosen],
        program_names=arguments.programs,
        includes_held_out=arguments.held_out,
        capped_rounds=min(arguments.rounds, capped_rounds),
        seconds=arguments.seconds,
        extra_rounds=arguments.extra_rounds,
    )
    with closing(bench):
        if needs_gpu:
            print(bench.conditions(bench.rounds), flush=True)
        for name in names:
            _measure(name, bench, stores)
    if stores:
        publish.write_docs()


if __name__ == "__main__":
    main()
