"""The statuses that jobs post in the shared folder. csrc/cooperation/job_status.h defines them.

They are read here, and not natively, because the native module cannot load without PyTorch.
"""

import contextlib
import fcntl
import os
import socket
import stat
import struct
import time
from dataclasses import dataclass
from pathlib import Path

_VERSION = b"tp-card2"
_START_OF_STATUS = struct.Struct("=8sQ256sQQqBBxxi7QqQ")
_LARGEST_STATUS = 4096
_COOPERATES = 1
_PHASES = ("resting", "running", "waiting")
_TRIM = 1
_LONGEST_SILENCE = 3
_TIME_TO_EXIT = 5


@dataclass(frozen=True)
class JobStatus:
    """What one job says about itself on one GPU. Times are those of `time.monotonic`."""

    gpu: str
    socket: Path
    command: str
    pid: int
    written: float
    cooperates: bool
    phase: str
    priority: int
    capacity: int
    held: int
    live: int
    idle: int
    reserved: int
    on_host: int
    waited_for: int
    trim_began: float
    trimmed: int

    @property
    def answers(self) -> bool:
        return abs(time.monotonic() - self.written) < _LONGEST_SILENCE

    def ask_to_trim(self) -> None:
        """The answer appears in the job's status. The request may be lost if the job is stopped."""
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            contextlib.suppress(OSError),
        ):
            sender.sendto(
                _VERSION + struct.pack("=Q", _TRIM), socket.MSG_DONTWAIT, str(self.socket)
            )


def read_statuses() -> list[JobStatus]:
    """Of the jobs that are alive. It removes what those that ended have left behind."""
    folder = Path(os.environ.get("TORCH_POOL_TEST_FOLDER", f"/dev/shm/torch_pool-{os.geteuid()}"))
    try:
        found = folder.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o77:
        raise RuntimeError(f"{folder} is not a folder that only this user can enter")
    statuses = []
    for path in folder.glob("*.*.card"):
        with contextlib.suppress(OSError):
            statuses.append(_read(path))
    return sorted(filter(None, statuses), key=lambda status: (status.gpu, status.pid))


def _read(path: Path) -> JobStatus | None:
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        tries = (_parse(path, os.pread(file, _LARGEST_STATUS, 0)) for _ in range(4))
        status = next(filter(None, tries), None)  # Its owner may be writing it.
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return status
        # Neighbours wait for the memory of a job that has only just ended.
        if status is None or abs(time.monotonic() - status.written) > _TIME_TO_EXIT:
            _socket_beside(path).unlink(missing_ok=True)
            path.unlink()
        return None
    finally:
        os.close(file)


def _parse(path: Path, data: bytes) -> JobStatus | None:
    if len(data) < _START_OF_STATUS.size or len(data) % 8:
        return None
    version, checksum, command, _, pid, written, flags, phase, priority, *rest = (
        _START_OF_STATUS.unpack_from(data)
    )
    words = memoryview(data).cast("Q")
    total = sum(words[at] * (2 * at + 1) for at in range(2, len(words))) % (1 << 64)
    if version != _VERSION or checksum != total or phase >= len(_PHASES):
        return None
    capacity, held, live, idle, reserved, on_host, waited_for, trim_began, trimmed = rest
    return JobStatus(
        gpu=_printable(path.name.split(".")[0]),
        socket=_socket_beside(path),
        command=_printable(command.rstrip(b"\0").replace(b"\0", b" ").decode(errors="replace")),
        pid=pid,
        written=written / 1e9,
        cooperates=bool(flags & _COOPERATES),
        phase=_PHASES[phase],
        priority=priority,
        capacity=capacity,
        held=held,
        live=live,
        idle=idle,
        reserved=reserved,
        on_host=on_host,
        waited_for=waited_for,
        trim_began=trim_began / 1e9,
        trimmed=trimmed,
    )


def _socket_beside(status: Path) -> Path:
    return status.with_name(f"{status.name.split('.')[-2]}.bell")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
