"""`torch-pool trim PID`: ask a cooperating process for its idle memory."""

import argparse
import time

from torch_pool._cli.statuses import JobStatus, read_statuses
from torch_pool._core.sizes import format_size

_PATIENCE_SECONDS = 10  # The process first waits for the work that it has queued.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=int, metavar="PID", help="as `torch-pool top` lists it")


def run(arguments: argparse.Namespace) -> int:
    pid = arguments.pid
    statuses = _statuses_of(pid)
    if not statuses:
        raise ValueError(f"{pid} is not among the processes that `torch-pool top` lists")
    asked = {status.socket: status for status in statuses if status.cooperates}
    if not asked:
        raise ValueError(f"process {pid} does not have cooperate=on")
    start = time.monotonic()
    for status in asked.values():
        status.ask_to_trim()
    while statuses := [status for status in _statuses_of(pid) if status.socket in asked]:
        if all(status.trim_began >= start for status in statuses):
            released = format_size(sum(status.trimmed for status in statuses))
            held = format_size(sum(status.held for status in statuses))
            print(f"Process {pid} gave back {released}, and still holds {held}.")
            return 0
        if time.monotonic() - start > _PATIENCE_SECONDS or not all(c.answers for c in statuses):
            raise RuntimeError(f"process {pid} did not answer; it is stopped, or its GPU is busy")
        time.sleep(0.01)
    print(f"Process {pid} has ended.")
    return 0


def _statuses_of(pid: int) -> list[JobStatus]:
    return [status for status in read_statuses() if status.pid == pid]
