"""The one table of settings, for `enable()`, TORCH_POOL and `replay --set`."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping

from torch_pool._core.sizes import (
    GIB,
    MIB,
    TOO_LARGE,
    Size,
    parse_duration,
    parse_limit,
    parse_share,
)
from torch_pool._loader.extension import native

_SWITCHES = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(
    ("0", "off", "false", "no"), False
)
_POLICIES = ("fail", "retry_after_free", "wait_and_retry", "checkpoint_and_fail")
_OFF = ("off", "none", "false", "no")
# A share in one of these is of the host's available memory.
_ON_THE_HOST = ("spill", "offload")
# Blanks and colons separate two settings only before a name, since a value may have them too.
_SEPARATOR = re.compile(r"[,;\n]|(?<=[^\s=:])(?:\s+(?=\w+\s*[=:])|:(?=\w+\s*=))")
_ASSIGNMENT = re.compile(r"([^=:]*)[=:](.*)", re.DOTALL)
# No shell takes the quotes off in a file of variables, as for Docker.
_PADDING = " \t\r\n\"'"
_PYTORCHS_OPTIONS = re.compile(
    r"backend|expandable_segments|garbage_collection_threshold|graph_capture_\w+|\w+_size_mb"
    r"|max_non_split_rounding_mb|per_process_memory_fraction|pinned_\w+|roundup_\w+"
)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, known, n=1, cutoff=0)[0]


def _parse_switch(value: object) -> bool:
    if _word(value) not in _SWITCHES:
        raise ValueError(f"{value!r} is neither on nor off")
    return _SWITCHES[_word(value)]


def _parse_switch_or_auto(value: object) -> bool | None:
    return None if _word(value) in ("auto", "none") else _parse_switch(value)


def _parse_page_size(value: object) -> int | None:
    if _word(value) in ("auto", "none"):
        return None
    size = parse_limit(value).bytes
    if not 0 < size <= GIB or size % (2 * MIB) != 0:
        raise ValueError(f"{value!r} must be auto, or a multiple of 2MiB up to 1GiB")
    return size


def _parse_slack(value: object) -> float | None:
    return None if _word(value) == "auto" else parse_share(value)


def _parse_cap(value: object) -> Size | None:
    return None if _word(value) in _OFF else parse_limit(value)


def _parse_host_cap(value: object) -> Size | None:
    # Unlike the other words for on, `1` may be a size that lacks its unit.
    if _word(value) in _SWITCHES and _word(value) != "1":
        return Size(share=0.5) if _SWITCHES[_word(value)] else None
    try:
        return _parse_cap(value)
    except ValueError as error:
        raise ValueError(f"{error}. `on` takes half of the host's available memory") from None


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
    "spill": _parse_host_cap,
    "offload": _parse_host_cap,
    "recompute": _parse_switch_or_auto,
    "cooperate": _parse_switch,
    "priority": _parse_priority,
    "pinned": _parse_switch,
    "trace": _parse_trace_file,
    "growth_warning": _parse_switch,
    "debug": _parse_switch,
}
# These have no value for one device alone.
FOR_THE_PROCESS = ("pinned", "growth_warning", "debug")


def _known_name(typed: str) -> str:
    name = _word(typed).replace("-", "_")
    if name in _PARSERS:
        return name
    if _PYTORCHS_OPTIONS.fullmatch(name):
        raise ValueError(f"{typed!r} is an option of PyTorch's; it goes in PYTORCH_CUDA_ALLOC_CONF")
    raise ValueError(
        f"unknown setting {typed!r}; did you mean {_nearest(name, _PARSERS)!r}?"
        f" The settings are {', '.join(_PARSERS)}."
    )


def parse_settings(given: Mapping[str, object]) -> dict[str, object]:
    """Check each name, and turn each value into its type."""
    parsed = {}
    for typed, value in given.items():
        name = _known_name(typed)
        try:
            parsed[name] = _PARSERS[name](value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    return parsed


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """Read texts such as `slack=1%,page_size=2MiB` or `slack:1%;page_size:2MiB`.

    A later value replaces an earlier one.
    """
    given = {}
    for item in _SEPARATOR.split(",".join(assignments)):
        if match := _ASSIGNMENT.fullmatch(item):
            given[_known_name(match[1].strip(_PADDING))] = match[2].strip(_PADDING)
        elif item.strip(_PADDING):
            raise ValueError(
                f"{item.strip()!r} is not of the form NAME=VALUE, such as slack=1.5%."
                " A comma or a semicolon ends a setting."
            )
    return parse_settings(given)


def settings_from_environment() -> dict[str, object] | None:
    """What TORCH_POOL asks for, or None if it is unset or off."""
    return parse_variable(os.environ.get("TORCH_POOL", ""))


def parse_variable(value: str) -> dict[str, object] | None:
    """The same for a value that TORCH_POOL might have."""
    text = value.strip(_PADDING) or "off"
    if _word(text) in _SWITCHES:
        return {} if _SWITCHES[_word(text)] else None
    try:
        return parse_assignments([text])
    except ValueError as error:
        raise ValueError(f"TORCH_POOL: {error}") from None


def to_native(settings: Mapping[str, object]) -> dict[str, object]:
    """Parsed settings as the native module takes them, less those that are set apart."""
    apart = ("trace", *FOR_THE_PROCESS)
    result = {name: value for name, value in settings.items() if name not in apart}
    for name, value in settings.items():
        if isinstance(value, Size) and name in _ON_THE_HOST:
            available = min(native().available_host_memory(), TOO_LARGE)
            result[name] = native().Quantity(value.of(available), 0)
        elif isinstance(value, Size):
            result[name] = native().Quantity(value.bytes, value.share)
        elif name == "on_oom":
            result[name] = getattr(native().OomPolicy, str(value))
    return result
