"""Turning the allocator on."""

import atexit
import functools
import os
import sys
import threading
import warnings
from typing import cast

from torch_pool._control.turns import CellTurns
from torch_pool._core import nccl
from torch_pool._core.enabled import is_enabled, mark_enabled
from torch_pool._core.gpus import missing_cuda
from torch_pool._core.legacy_ipc import watch_for_legacy_ipc
from torch_pool._core.settings import parse_settings, settings_from_environment, to_native
from torch_pool._debugging.start import set_debugging
from torch_pool._explaining.roots import notebook_shell
from torch_pool._explaining.uncaught import explain_uncaught_errors
from torch_pool._loader.extension import native
from torch_pool._pytorch.growth_warning import warn_of_growth
from torch_pool._pytorch.install import install
from torch_pool._tracing.recording import record_every_gpu

_DEFAULTS = {"fences": True, "growth_warning": True}
_ONLY_SPILLS = "With debug=on, nothing is recomputed, and offload only spills, which is slower."

_lock = threading.RLock()


def enable(**settings: object) -> None:
    """Make torch_pool the CUDA allocator of this process.

    It works at any time. Tensors that exist already stay with the stock allocator.

    docs/settings.md lists the settings. They override those in TORCH_POOL, and apply to every
    device. A later call changes the settings that it names, and no others.

    Raises:
        ValueError: for an unknown setting or a bad value.
        RuntimeError: without a GPU, during a graph capture, or over another allocator in use.
    """
    given = parse_settings(settings)
    # `missing_cuda` imports torch, which calls `enable()` itself if TORCH_POOL is set. So do not
    # hold the lock yet: another thread that is importing torch may need it.
    if not is_enabled() and (reason := missing_cuda()):
        raise RuntimeError(
            f"torch_pool cannot be enabled: {reason}. To run the same script without a GPU, call"
            " enable() only `if torch.cuda.is_available()`. To try the pool without one, run"
            " `torch-pool replay gpt2_fixed --simulate`."
        )
    with _lock:
        if not is_enabled():
            given = _DEFAULTS | (settings_from_environment() or {}) | given
            _start()
        if given.get("debug", native().is_debugging()):
            if given.get("offload") or given.get("recompute"):
                warnings.warn(_ONLY_SPILLS, stacklevel=2)
            if given.get("recompute"):
                given["recompute"] = False
        native().configure(to_native(nccl.registration.make_safe(given)))
        if "pinned" in given:
            native().use_pinned_pool(bool(given["pinned"]))
        if "growth_warning" in given:
            warn_of_growth(bool(given["growth_warning"]))
        if "trace" in given:
            record_every_gpu(cast("str | None", given["trace"]))
        # It cannot be undone, so it comes after all that may be refused.
        if "debug" in given:
            set_debugging(bool(given["debug"]))


def enable_from_environment() -> None:
    """Enable if TORCH_POOL says so. Without a GPU, only warn: `import torch` must still work."""
    if is_enabled() or _is_the_command() or settings_from_environment() is None:
        return
    if reason := missing_cuda():
        _warn_once(f"TORCH_POOL is set, but has no effect: {reason}.")
    else:
        enable()


def _is_the_command() -> bool:
    """`torch-pool` runs no job, and has to start under a bad TORCH_POOL in order to report it."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module that it is to run.
        return sys.orig_argv[-len(sys.argv) :][0] in ("torch_pool", "-mtorch_pool")
    return os.path.basename(program) == "torch-pool"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _warn_of_offloading() -> None:
    """For a job that has ended before its fifth step."""
    for warning in native().take_offload_warnings():
        warnings.warn(warning, stacklevel=1)


def _start() -> None:
    import torch

    install()
    mark_enabled()
    watch_for_legacy_ipc()
    atexit.register(_warn_of_offloading)
    explain_uncaught_errors()
    if shell := notebook_shell():
        CellTurns(shell)
    torch.cuda._lazy_call(_follow_nccl_variables)


def _follow_nccl_variables() -> None:
    """Runs as CUDA starts, because a script may set them after `import torch` or `enable()`."""
    if changes := nccl.registration.make_safe({}):
        native().configure(to_native(changes))
