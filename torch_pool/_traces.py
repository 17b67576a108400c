"""Finding and reading trace files."""

import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_pool._sizes import GIB, format_size

SHIPPED = {
    path.name.removesuffix(".trace.xz"): path
    for path in sorted((Path(__file__).parent / "traces").glob("*.trace.xz"))
}

_LARGEST = GIB
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}


def read_trace(name: str) -> str:
    """The text of a plain, xz or gzip file, or of the shipped trace of that name."""
    path = Path(name) if Path(name).exists() else SHIPPED.get(name)
    if path is None:
        raise ValueError(f"no such file, and no such shipped trace ({', '.join(SHIPPED)})")
    try:
        with path.open("rb") as file:
            decompress = _DECOMPRESSORS.get(file.peek(2)[:2])
            data: bytes = (decompress(file) if decompress else file).read(_LARGEST + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot be read: {error}") from error
    if len(data) > _LARGEST:
        raise ValueError(f"holds more than {format_size(_LARGEST)} of text")
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace").read()
