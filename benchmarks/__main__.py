"""Run the comparison: `python -m benchmarks [--rounds N] [--no-docs] [PART ...]`."""

import argparse
import sys
import time

from benchmarks import parts, pool_alone, publish, workers
from torch_pool._extension import missing_cuda, native


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts.ALL))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--no-docs", action="store_true", help="print the tables, and write nothing"
    )
    parser.add_argument("--docs-only", action="store_true", help="write the stored results again")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts.ALL) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(parts.ALL)}, and there must be a round or more")
    if arguments.docs_only:
        publish.write_docs()
    elif reason := missing_cuda():
        print(f"The rivals need a GPU, and {reason}. These figures are simulated.")
        pool_alone.table(simulate=True).show()
    else:
        _measure(arguments.parts or list(parts.ALL), arguments.rounds, not arguments.no_docs)


def _measure(names: list[str], rounds: int, publishes: bool) -> None:
    native()
    with workers.start(workers.available()) as team:
        team.share_out("drivers.build", ["c10_replay", "by_hand"])
        team.prepare("device.describe")
        machine = f"{team.call(workers.CACHING, 'device.describe')}, in {rounds} rounds"
        print(machine, flush=True)
        for name in names:
            start = time.monotonic()
            for key, table in parts.ALL[name](team, rounds):
                table.machine = machine
                table.show()
                if publishes:
                    publish.store(key, table)
            print(f"\n({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)
    if publishes:
        publish.write_docs()


if __name__ == "__main__":
    main()
