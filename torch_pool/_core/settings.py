"""The one table of settings, for `enable()`, TORCH_POOL and `replay --set`."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping

from torch_pool._core.sizes import GIB, MIB, Size, parse_duration, parse_share, parse_size
from torch_pool._loader.extension import native

_SWITCHES = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(
    ("0", "off", "false", "no"), False
)
_POLICIES = ("fail", "retry_after_free", "wait_and_retry", "checkpoint_and_fail")


def _word(value: object) -> str:
    return str(value).strip().lower()


def _nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, known, n=1, cutoff=0)[0]


def _parse_switch(value: object) -> bool:
    if _word(value) not in _SWITCHES:
        raise ValueError(f"{value!r} is neither on nor off")
    return _SWITCHES[_word(value)]


def _parse_page_size(value: object) -> int | None:
    if _word(value) in ("auto", "none"):
        return None
    size = parse_size(value).bytes
    if not 0 < size <= GIB or size % (2 * MIB) != 0:
        raise ValueError(f"{value!r} must be auto, or a multiple of 2MiB up to 1GiB")
    return size


def _parse_slack(value: object) -> float | None:
    return None if _word(value) == "auto" else parse_share(value)


def _parse_cap(value: object) -> Size | None:
    return None if _word(value) in ("off", "none") else parse_size(value)


def _parse_headroom(value: object) -> Size | None:
    return None if _word(value) == "auto" else _parse_cap(value) or Size()


def _parse_policy(value: object) -> str:
    if _word(value) not in _POLICIES:
        nearest = _nearest(_word(value), _POLICIES)
        raise ValueError(f"{value!r} is not one of {', '.join(_POLICIES)}; did you mean {nearest}?")
    return _word(value)


def _parse_priority(value: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", _word(value)):
        raise ValueError(f"{value!r} is not a whole number of up to nine digits, such as 1 or -5")
    return int(_word(value))


def _parse_trace_file(value: object) -> str | None:
    if _word(value) == "none" or _SWITCHES.get(_word(value)) is False:
        return None
    if not isinstance(value, str | os.PathLike) or _word(value) in ("", *_SWITCHES):
        raise ValueError(f"{value!r} is not the name of a file to record to")
    path = os.path.abspath(os.path.expanduser(os.fspath(value).strip()))
    if path.endswith((".xz", ".gz")):
        raise ValueError(f"{path} would be plain text; name it so, and compress it afterwards")
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path)):
        raise ValueError(f"{path} is not a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise ValueError(f"{path} cannot be written")
    return path


# The defaults are in csrc/base/settings.h, and docs/settings.md explains each.
_PARSERS: dict[str, Callable[[object], object]] = {
    "page_size": _parse_page_size,
    "slack": _parse_slack,
    "max_pending": _parse_cap,
    "fences": _parse_switch,
    "virtual_memory": _parse_switch,
    "reserve": _parse_cap,
    "budget": _parse_cap,
    "headroom": _parse_headroom,
    "on_oom": _parse_policy,
    "oom_timeout": parse_duration,
    "spill": _parse_cap,
    "offload": _parse_cap,
    "cooperate": _parse_switch,
    "priority": _parse_priority,
    "pinned": _parse_switch,
    "trace": _parse_trace_file,
    "growth_warning": _parse_switch,
}


def parse_settings(given: Mapping[str, object]) -> dict[str, object]:
    """Check each name, and turn each value into its type."""
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise ValueError(
                f"unknown setting {name!r}; did you mean {_nearest(name.lower(), _PARSERS)!r}?"
                f" The settings are {', '.join(_PARSERS)}."
            )
        try:
            parsed[name] = _PARSERS[name](value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    return parsed


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """Read texts such as `slack=1%,page_size=2MiB`. A later value replaces an earlier one."""
    given = {}
    for item in ",".join(assignments).split(","):
        name, equals, value = item.partition("=")
        if equals:
            given[name.strip()] = value
        elif item.strip():
            raise ValueError(f"{item.strip()!r} is not of the form NAME=VALUE, such as slack=1%")
    return parse_settings(given)


def settings_from_environment() -> dict[str, object] | None:
    """What TORCH_POOL asks for, or None if it is unset or off."""
    text = os.environ.get("TORCH_POOL", "").strip() or "off"
    if _word(text) in _SWITCHES:
        return {} if _SWITCHES[_word(text)] else None
    try:
        return parse_assignments([text])
    except ValueError as error:
        raise ValueError(f"TORCH_POOL: {error}") from None


def to_native(settings: Mapping[str, object]) -> dict[str, object]:
    """Parsed settings as the native module takes them, less those that are set apart."""
    apart = ("pinned", "trace", "growth_warning")
    result = {name: value for name, value in settings.items() if name not in apart}
    for name, value in settings.items():
        if isinstance(value, Size):
            result[name] = native().Quantity(value.bytes, value.share)
        elif name == "on_oom":
            result[name] = getattr(native().OomPolicy, str(value))
    return result
