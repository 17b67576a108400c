"""Finding and reading trace files and snapshots."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_pool._loader.extension import native
from torch_pool._tracing import files, snapshot_reader

if TYPE_CHECKING:
    from torch_pool import _native

SHIPPED = {
    path.name.removesuffix(".trace.xz"): path
    for path in sorted((Path(__file__).parents[1] / "traces").glob("*.trace.xz"))
}


@dataclass(frozen=True)
class Job:
    """A parsed trace and, if it came from a snapshot, what else that says."""

    name: str
    trace: _native.Trace
    snapshot: dict[str, Any] | None = None


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, Any]
    trace: str
    origins: list[snapshot_reader.Origin]  # One for each allocation of the trace.


def load(name: str, device: int | None = None) -> Job:
    """A file, or the shipped trace of that name. `device` is a snapshot's."""
    with _errors_named(name):
        data = _read(name)
        if not files.is_snapshot(data):
            if device is not None:
                raise ValueError("--device chooses a GPU of a snapshot, and this is a trace")
            return Job(name, native().Trace(files.decode(data)))
        snapshot = _convert_snapshot(data, device)
        return Job(name, native().Trace(snapshot.trace), snapshot.facts)


def load_snapshot(name: str, device: int | None = None) -> Snapshot:
    with _errors_named(name):
        if not exists(name):
            raise ValueError("no such file")
        if not files.is_snapshot(data := _read(name)):
            raise ValueError(
                "is no memory snapshot, and a trace has no lines of source."
                " torch.cuda.memory._dump_snapshot() saves one"
            )
        return _convert_snapshot(data, device)


def read_trace(name: str) -> str:
    return files.decode(_read(name))


def exists(name: str) -> bool:
    return Path(name).exists() or name in SHIPPED


@contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name}: {error}") from error


def _read(name: str) -> bytes:
    if not exists(name):
        raise ValueError(f"no such file, and no such shipped trace ({', '.join(SHIPPED)})")
    return files.read(Path(name) if Path(name).exists() else SHIPPED[name])


def _convert_snapshot(data: bytes, device: int | None) -> Snapshot:
    reader = [sys.executable, "-I", "-S", snapshot_reader.__file__]
    chosen = [] if device is None else [str(device)]
    result = subprocess.run([*reader, *chosen], input=data, capture_output=True, check=False)
    status, message = result.returncode, result.stderr.decode(errors="replace").strip()
    if status == snapshot_reader.REFUSED:
        raise ValueError(message)
    # The kernel enforces the reader's time limit, and the host's memory, with these signals.
    if status in (snapshot_reader.TOO_COSTLY, -signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError("the file takes far more time or memory than a snapshot of its size")
    if status != 0:
        raise ValueError(f"the snapshot reader crashed with status {status}\n{message}".strip())
    facts, origins, trace = result.stdout.decode().split("\n", 2)
    distinct, numbers = json.loads(origins)
    known = [snapshot_reader.Origin(*fields) for fields in distinct]
    return Snapshot(json.loads(facts), trace, [known[number] for number in numbers])
