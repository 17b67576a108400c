"""Loading the native module that matches the installed PyTorch."""

from __future__ import annotations

import atexit
import ctypes
import functools
import importlib.util
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch_pool._loader import cache
from torch_pool._loader.progress import progress

if TYPE_CHECKING:
    from torch_pool import _native

_lock = threading.Lock()


@functools.cache
def native() -> _native.Module:
    """The native module, compiled first if no binary matches."""
    import torch  # noqa: F401 - it brings the libraries that the module links against.

    with _lock:
        return _load_once()


@functools.cache
def _load_once() -> _native.Module:
    if reason := _missing_gil():
        raise RuntimeError(reason)
    if (binary := cache.existing_binary(_loads)) is None:
        with progress("Compiling torch_pool") as show:
            binary = cache.cached_binary(_loads, show)
    module = _load(binary)
    if hasattr(module, "shut_down"):
        atexit.register(module.shut_down)
    return module


def _missing_gil() -> str | None:
    """A free-threaded Python turns the GIL on as it loads the module, unless it is told not to."""
    if getattr(sys.flags, "gil", None) != 0:
        return None
    return (
        "torch_pool needs the GIL, which keeps other threads away from memory while it moves."
        " Run Python without PYTHON_GIL=0 and -X gil=0."
    )


def _loads(binary: Path) -> bool:
    """False for a binary that is missing, damaged, or built against other system libraries."""
    try:
        ctypes.CDLL(str(binary))
    except OSError:
        return False
    return True


def _load(binary: Path) -> _native.Module:
    spec = importlib.util.spec_from_file_location("torch_pool._native", binary)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast("_native.Module", module)
