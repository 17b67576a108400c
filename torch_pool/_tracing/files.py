"""Getting a trace or a snapshot out of a file, however it was packed."""

import bz2
import codecs
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from torch_pool._core.sizes import MIB, format_size
from torch_pool._loader.extension import native

_Unpacker = Callable[[Any], Any]

_STEP = 4 * MIB
_HEAD = 1024
_MOST_LAYERS = 4
# The memory that reading takes at its peak: the bytes and their text, and then the parsed events.
_COPIES = 3
_BYTES_PER_LINE = 64
_PICKLES = (b"\x80", b"(d", b"(l", b"}", b"]")  # Protocol 2 and later, then 0, then 1.
_UNREADABLE = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"\x04\x22\x4d\x18": "is compressed with lz4; unpack it first",
    b"7z\xbc\xaf": "is a 7z archive; unpack it first",
    b"Rar!": "is a RAR archive; unpack it first",
    b"version https://git-lfs": "is a pointer of Git LFS; run `git lfs pull` to get the file",
}
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


def read(path: Path) -> bytes:
    """The bytes inside any compression or archive."""
    try:
        with path.open("rb") as file:
            largest = native().LARGEST_TRACE
            source: Any = file if file.seekable() else io.BytesIO(file.read(largest + 1))
            for _ in range(_MOST_LAYERS):
                data = _unpacked(source)
                if _unpacker_for(data) is None:
                    return _checked(data)
                source = io.BytesIO(data)
    except _DAMAGE as error:
        raise ValueError(f"cannot be read: {error}") from error
    raise ValueError(f"is packed more than {_MOST_LAYERS} times over; unpack it first")


def decode(data: bytes) -> str:
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()


def is_snapshot(data: bytes) -> bool:
    """Whether it starts as a pickle or JSON does. No trace can."""
    return data.startswith(_PICKLES) or _first_character(data) in ("{", "[")


def _first_character(data: bytes) -> str:
    return decode(data[:_HEAD]).lstrip()[:1]


def _checked(data: bytes) -> bytes:
    for start, cause in _UNREADABLE.items():
        if data.startswith(start):
            raise ValueError(cause)
    if _first_character(data) == "<":
        raise ValueError("is a web page or a picture; give the snapshot that it was made from")
    return data


def _unpacker_for(data: bytes) -> _Unpacker | None:
    if data[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        return _from_tar
    unpackers: dict[bytes, _Unpacker] = {
        b"\xfd7": lzma.open,
        b"\x1f\x8b": gzip.open,
        b"BZ": bz2.open,
        b"PK": _from_zip,
    }
    return unpackers.get(data[:2])


def _unpacked(source: Any) -> bytes:
    """Takes off one layer. It measures first, so that a file that is too large is never held."""
    unpack = _unpacker_for(source.read(_HEAD)) or (lambda plain: plain)
    source.seek(0)
    size = _measure(unpack(source))
    source.seek(0)
    data: bytes = unpack(source).read(size)
    return data


def _measure(content: Any) -> int:
    size, lines, is_trace = 0, 0, True
    available = native().available_host_memory()
    while part := content.read(_STEP):
        is_trace &= size > 0 or not (is_snapshot(part) or _unpacker_for(part))
        size += len(part)
        if size > native().LARGEST_TRACE:
            raise ValueError(f"holds more than {format_size(native().LARGEST_TRACE)}")
        lines += part.count(b"\n") or part.count(b"\r")
        # A whole part without a line break is an error. Stop here; the parser reports the line.
        if is_trace and len(part) == _STEP and b"\n" not in part and b"\r" not in part:
            break
    if (need := _COPIES * size + (_BYTES_PER_LINE * lines if is_trace else 0)) > available:
        raise ValueError(
            f"is too large for this host's memory: reading it takes about {format_size(need)},"
            f" and {format_size(available)} is available"
        )
    return size


def _from_zip(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [member.filename for member in archive.infolist() if not member.is_dir()]
    # `torch.save` writes a zip file, with the pickle under this name.
    saved = [name for name in names if PurePosixPath(name).name == "data.pkl"]
    return archive.open(_only_one(saved or names))


def _from_tar(file: Any) -> Any:
    archive = tarfile.TarFile(fileobj=file)
    return archive.extractfile(_only_one([member.name for member in archive if member.isfile()]))


def _only_one(names: list[str]) -> str:
    """Leaves out the hidden files that macOS adds to an archive."""
    files = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    if not files:
        raise ValueError("is an archive with no file in it")
    if len(files) > 1:
        raise ValueError(
            f"is an archive of {len(files):,} files, such as {files[0]!r:.80} and {files[1]!r:.80};"
            " unpack it, and name one"
        )
    return files[0]
