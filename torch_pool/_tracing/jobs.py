"""Finding and reading trace files and snapshots."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import lzma
import signal
import subprocess
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_pool._core.sizes import MIB, format_size
from torch_pool._loader.extension import native
from torch_pool._tracing import snapshot_reader

if TYPE_CHECKING:
    from torch_pool import _native

SHIPPED = {
    path.name.removesuffix(".trace.xz"): path
    for path in sorted((Path(__file__).parents[1] / "traces").glob("*.trace.xz"))
}

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}
_PICKLE = b"\x80"  # No text in UTF-8 or UTF-16 starts with it.
_STEP = 4 * MIB


@dataclass(frozen=True)
class Job:
    """A parsed trace and, if it came from a snapshot, what else that says."""

    name: str
    trace: _native.Trace
    snapshot: dict[str, Any] | None = None


def load(name: str, device: int | None = None) -> Job:
    """A plain, xz or gzip file, or the shipped trace of that name. `device` is a snapshot's."""
    try:
        data = _read(name)
        if not data.startswith(_PICKLE):
            if device is not None:
                raise ValueError("--device chooses a GPU of a snapshot, and this is a trace")
            return Job(name, native().Trace(_decode(data)))
        facts, text = _convert_snapshot(data, device)
        return Job(name, native().Trace(text), facts)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name}: {error}") from error


def read_trace(name: str) -> str:
    return _decode(_read(name))


def exists(name: str) -> bool:
    return Path(name).exists() or name in SHIPPED


def _read(name: str) -> bytes:
    if not exists(name):
        raise ValueError(f"no such file, and no such shipped trace ({', '.join(SHIPPED)})")
    try:
        with (Path(name) if Path(name).exists() else SHIPPED[name]).open("rb") as file:
            # Measure first and read afterwards, so that a file that is too large is never held.
            source = file if file.seekable() else io.BytesIO(file.read(native().LARGEST_TRACE + 1))
            decompress: Callable[..., Any] = _DECOMPRESSORS.get(source.read(2), _unchanged)
            source.seek(0)
            size = _measure(decompress(source))
            source.seek(0)
            data: bytes = decompress(source).read(size)
            return data
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot be read: {error}") from error


def _unchanged(file: Any) -> Any:
    return file


def _measure(content: Any) -> int:
    size, is_text = 0, True
    while part := content.read(_STEP):
        is_text &= size > 0 or not part.startswith(_PICKLE)
        size += len(part)
        if size > native().LARGEST_TRACE:
            raise ValueError(f"holds more than {format_size(native().LARGEST_TRACE)}")
        # A whole part without a line break is an error. Stop here; the parser reports the line.
        if is_text and len(part) == _STEP and b"\n" not in part and b"\r" not in part:
            break
    return size


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()


def _convert_snapshot(data: bytes, device: int | None) -> tuple[dict[str, Any], str]:
    reader = [sys.executable, "-I", "-S", snapshot_reader.__file__]
    chosen = [] if device is None else [str(device)]
    result = subprocess.run([*reader, *chosen], input=data, capture_output=True, check=False)
    status, message = result.returncode, result.stderr.decode(errors="replace").strip()
    if status == snapshot_reader.REFUSED:
        raise ValueError(message)
    # The kernel enforces the reader's time limit, and the host's memory, with these signals.
    if status in (snapshot_reader.TOO_COSTLY, -signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError("the pickle takes far more time or memory than a snapshot of its size")
    if status != 0:
        raise ValueError(f"the snapshot reader crashed with status {status}\n{message}".strip())
    facts, _, text = result.stdout.decode().partition("\n")
    return json.loads(facts), text
