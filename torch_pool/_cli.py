"""The `torch-pool` command."""

import argparse
import sys
from collections.abc import Sequence

import torch_pool
from torch_pool import _doctor, _plot, _replay


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torch-pool", description=torch_pool.__doc__, allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=torch_pool.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    _replay.add_arguments(
        commands.add_parser("replay", help="run a trace through the pool", allow_abbrev=False)
    )
    _plot.add_arguments(
        commands.add_parser("plot", help="draw where a trace's memory goes", allow_abbrev=False)
    )
    commands.add_parser("doctor", help="check the versions, the build and the GPUs")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "doctor":
            return _doctor.run()
        return _replay.run(arguments) if arguments.command == "replay" else _plot.run(arguments)
    except KeyboardInterrupt:
        return 130
    except (ValueError, RuntimeError) as error:
        print(f"torch-pool: error: {error}", file=sys.stderr)
        return 2
