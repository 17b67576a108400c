"""Sizes, shares and durations as people type and read them."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

TOO_LARGE = 1 << 60
_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*([a-z%]*)", re.ASCII)
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = (
    {"ms": 0.001}
    | dict.fromkeys(("", "s", "sec", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hour", "hours"), 3600)
)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of whichever memory it is applied to."""

    bytes: int = 0
    share: float = 0.0

    def of(self, capacity: int) -> int:
        return self.bytes + int(self.share * capacity)


def _split(value: object, example: str) -> tuple[Fraction, str]:
    """The number and the lower-case unit of a typed amount."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{value!r} is not an amount; write one such as {example}")
    text = str(value).strip().lower().replace("_", "")
    if text.startswith("-"):
        raise ValueError(f"{value!r} is negative")
    match = _AMOUNT.fullmatch(text)
    if match is None:
        raise ValueError(f"{value!r} is not an amount; write one such as {example}")
    return Fraction(match[1]), match[2]


def parse_size(value: object) -> Size:
    """Read `20GiB`, `20g` (both binary), `20 GB` (decimal), `80%` or a whole number of bytes."""
    number, unit = _split(value, "20GiB or 80%")
    if unit == "%":
        return Size(share=parse_share(value))
    if unit not in _UNITS:
        raise ValueError(f"{value!r} has an unknown unit; use KiB, MiB, GiB, KB, MB, GB or %")
    if _UNITS[unit] == 1 and number.denominator != 1:
        raise ValueError(f"{value!r} is not a whole number of bytes; add a unit such as GiB or %")
    size = math.floor(number * _UNITS[unit])
    if size >= TOO_LARGE:
        raise ValueError(f"{value!r} is larger than any device")
    return Size(bytes=size)


def parse_limit(value: object) -> Size:
    """A size for part of a whole device or host, where `24` cannot have been meant as bytes."""
    size = parse_size(value)
    if 0 < size.bytes < MIB and _split(value, "")[1] == "":
        likely = f"{size.bytes}{'GiB' if size.bytes < KIB else 'MiB'}"
        raise ValueError(
            f"{value!r} has no unit, and would be {size.bytes} B; add one, as in {likely}"
        )
    return size


def parse_share(value: object) -> float:
    """Read `1%` or `0.01`."""
    number, unit = _split(value, "1% or 0.01")
    if unit not in ("", "%"):
        raise ValueError(f"{value!r} is not a share; write one such as 1% or 0.01")
    if unit == "" and number >= 1:
        raise ValueError(f"{value!r} is ambiguous; write a percentage, or a fraction below 1")
    if number > 100:
        raise ValueError(f"{value!r} is more than 100%")
    return float(number / 100 if unit == "%" else number)


def parse_duration(value: object) -> float:
    """Read `90`, `90s`, `500ms`, `2min` or `inf` as seconds."""
    if str(value).strip().lower() == "inf":
        return math.inf
    number, unit = _split(value, "30s or 2min")
    if unit not in _TIME_UNITS:
        raise ValueError(f"{value!r} has an unknown unit; use ms, s, min or h")
    return float(number) * _TIME_UNITS[unit] if number < TOO_LARGE else math.inf


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size} B"
