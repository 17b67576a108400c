"""Check the `wide` programs without a GPU: `python -m benchmarks.programs [NAME ...]`.

Each takes two steps on the CPU at a tiny size. Nothing is measured.
"""

import sys
import traceback

import torch

from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.programs.program import Program, Setup


def _works(program: Program) -> bool:
    try:
        step = program.start(Setup(torch.device("cpu"), is_tiny=True))
        step()
        step()
    except Exception:
        traceback.print_exc()
        print("FAILED", program.name, flush=True)
        return False
    print("ok", program.name, flush=True)
    return True


def main() -> None:
    programs = {program.name: program for program in PROGRAMS}
    names = sys.argv[1:] or list(programs)
    if set(names) - set(programs):
        sys.exit(f"the programs are {', '.join(programs)}")
    sys.exit(1 if [name for name in names if not _works(programs[name])] else 0)


if __name__ == "__main__":
    main()
