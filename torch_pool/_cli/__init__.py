"""The `torch-pool` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import torch_pool
from torch_pool._cli import doctor, explain, plot, replay, top, trim


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torch-pool", description=torch_pool.__doc__, allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=torch_pool.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    replay.add_arguments(
        commands.add_parser("replay", help="run a trace through the pool", allow_abbrev=False)
    )
    plot.add_arguments(
        commands.add_parser("plot", help="draw where a trace's memory goes", allow_abbrev=False)
    )
    explain.add_arguments(
        commands.add_parser(
            "explain", help="say what holds a snapshot's memory", allow_abbrev=False
        )
    )
    top.add_arguments(
        commands.add_parser("top", help="show who has what on each GPU", allow_abbrev=False)
    )
    trim.add_arguments(
        commands.add_parser("trim", help="ask a process for its idle memory", allow_abbrev=False)
    )
    commands.add_parser("doctor", help="check the versions, the build and the GPUs")
    arguments = parser.parse_args(argv)
    # Importing PyTorch warns if NumPy is missing, but no command needs it.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    # The variable is for jobs. Left in place, it would act when a command imports PyTorch.
    variable = os.environ.pop("TORCH_POOL", "")
    runners: dict[str, Callable[[argparse.Namespace], int]] = {
        "replay": replay.run,
        "plot": plot.run,
        "explain": explain.run,
        "top": top.run,
        "trim": trim.run,
        "doctor": lambda _: doctor.run(variable),
    }
    try:
        status = runners[arguments.command](arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect the output, or Python's last flush
        # at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, RuntimeError) as error:
        print(f"torch-pool: error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("torch-pool: error: the input is too large for this host's memory", file=sys.stderr)
        return 2
