"""Run the comparison: `python -m benchmarks [--rounds N] [--no-docs] [PART ...]`."""

import argparse
import sys
import time

from benchmarks import parts, pool_alone, publish, reading, workers
from torch_pool._core.gpus import missing_cuda
from torch_pool._loader.extension import native

_PARTS = [*parts.ALL, "reading"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-docs", action="store_true", help="print the tables, and write nothing"
    )
    parser.add_argument("--docs-only", action="store_true", help="write the stored results again")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(_PARTS) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(_PARTS)}, and there must be a round or more")
    names = [] if arguments.docs_only else arguments.parts or _PARTS
    on_gpu = [name for name in names if name in parts.ALL]
    if on_gpu and (reason := missing_cuda()):
        print(f"The rivals need a GPU, and {reason}. These figures are simulated.")
        pool_alone.table(simulate=True).show()
        return
    for key, table in _measure(on_gpu, "reading" in names, arguments.rounds):
        table.show()
        if not arguments.no_docs:
            publish.store(key, table)
    if not arguments.no_docs:
        publish.write_docs()


def _measure(on_gpu: list[str], reads: bool, rounds: int) -> parts.Tables:
    if reads:
        yield "reading", reading.table(rounds)
    if not on_gpu:
        return
    native()
    with workers.start(workers.available()) as team:
        team.share_out("drivers.build", ["c10_replay", "by_hand"])
        team.prepare("device.describe")
        machine = f"{team.call(workers.CACHING, 'device.describe')}, in {rounds} rounds"
        print(machine, flush=True)
        for name in on_gpu:
            start = time.monotonic()
            for key, table in parts.ALL[name](team, rounds):
                table.machine = machine
                yield key, table
            print(f"\n({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)


if __name__ == "__main__":
    main()
