"""Keeps NCCL from registering pages that can move.

NCCL remembers which physical memory lay under a registered address. If the pool then puts other
pages there, collectives use the old ones and report no error. Memory is registered in three ways:

- NCCL registers the buffers of captured collectives, unless NCCL_GRAPH_REGISTER is 0.
- PyTorch's register hook registers every segment, if the user turns it on.
- PyTorch's `nccl2` backend registers every segment.

PyTorch stops the last two while its `expandable_segments` setting reads as on, which the native
allocator sees to.
"""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
# If both are set, PyTorch follows the first.
_HOOK_VARIABLES = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


class _Registration:
    def __init__(self) -> None:
        self._uses_pages = True
        self._forbids_pages = False
        self._warned: set[str] = set()

    def make_safe(self, settings: Mapping[str, object]) -> dict[str, object]:
        """The parsed `settings`, changed as NCCL's variables now require."""
        import torch

        safe = dict(settings)
        # Once CUDA has started there may be pages, and the hook would register those as well.
        if not torch.cuda.is_initialized():
            self._follow_hook()
        if self._forbids_pages:
            safe["virtual_memory"] = False
        self._uses_pages = bool(safe.get("virtual_memory", self._uses_pages))
        # NCCL reads it only once, and pages may be turned on later, so set it even without them.
        if _graph_register() is None:
            os.environ[_GRAPH_REGISTER] = "0"
        if self._uses_pages and _graph_register() != "0":
            self._warn_once(
                f"{_GRAPH_REGISTER} is on, so NCCL registers the buffers of captured collectives."
                " They may give wrong results on torch_pool's pages. Unset it, or set"
                " virtual_memory=off."
            )
        return safe

    def note_late_start(self) -> None:
        """For a process that used CUDA before `enable()`: NCCL may have read its variables."""
        import torch.distributed as dist

        self._follow_hook()
        has_nccl = dist.is_available() and dist.is_initialized() and dist.get_backend() != "gloo"
        if has_nccl and _graph_register() is None:
            self._forbids_pages = True
            self._warn_once(
                "NCCL started before torch_pool, and may register pages that move, so torch_pool"
                " uses plain cudaMalloc segments. To get the page pool, call enable() before"
                f" init_process_group(), or start the job with {_GRAPH_REGISTER}=0."
            )

    def _follow_hook(self) -> None:
        if hook := _hook_variable():
            self._forbids_pages = True
            self._warn_once(
                f"{hook} registers every segment with NCCL, and registered pages cannot move, so"
                " torch_pool uses plain cudaMalloc segments. Unset it to get the page pool."
            )

    def warn_before_pause(self) -> None:
        if self._uses_pages and _graph_register() not in (None, "0"):
            warnings.warn(
                f"{_GRAPH_REGISTER} is on, and NCCL keeps its registration of the pages that this"
                " pause releases. Captured collectives may give wrong results after resume().",
                stacklevel=3,
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


registration = _Registration()


def _hook_variable() -> str | None:
    """The variable that turns the hook on, if one does."""
    name = next((name for name in _HOOK_VARIABLES if name in os.environ), None)
    return name if name and os.environ[name].lower() in ("1", "y", "yes", "t", "true") else None


def _graph_register() -> str | None:
    """The value that NCCL will find: in the environment, or else in its configuration files."""
    if value := os.environ.get(_GRAPH_REGISTER, "").strip():
        return value
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in (users_file, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                if name == _GRAPH_REGISTER and value.strip():
                    return value.strip()
    return None
