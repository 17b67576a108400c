"""Keeps NCCL from registering pages that can move.

NCCL remembers which physical memory lay under a registered address. If the pool then puts other
pages there, collectives use the old ones and report no error. Memory is registered in three ways:

- NCCL registers the buffers of captured collectives, unless NCCL_GRAPH_REGISTER is 0.
- PyTorch's register hook registers every segment, if the user turns it on.
- PyTorch's `nccl2` backend registers every segment.

The first is switched off here, and again by the native allocator as each capture begins. PyTorch
stops the last two while its `expandable_segments` setting reads as on, which the native allocator
sees to. Where it is too late for either, the pool uses no pages.
"""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from torch_pool._loader.extension import native

_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
_LOCAL_REGISTER = "NCCL_LOCAL_REGISTER"
# If both are set, PyTorch follows the first.
_HOOK_VARIABLES = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


class _Registration:
    def __init__(self) -> None:
        self._wants_pages = True
        self._forbids_pages = False
        self._has_switched_off = False
        self._warned: set[str] = set()

    def make_safe(self, settings: Mapping[str, object]) -> dict[str, object]:
        """The parsed `settings`, changed as NCCL's variables now require."""
        import torch

        # Once CUDA has started there may be pages, and the hook would register those as well.
        if not torch.cuda.is_initialized():
            self._follow_hook()
        self._wants_pages = bool(settings.get("virtual_memory", self._wants_pages))
        if self._wants_pages and not self._forbids_pages:
            self._switch_off_graph_registration()
        return {**settings, "virtual_memory": False} if self._forbids_pages else dict(settings)

    def note_late_start(self) -> None:
        """For a process that used CUDA before `enable()`: PyTorch may have started its hook."""
        self._follow_hook()

    def _switch_off_graph_registration(self) -> None:
        given = _nccl_variable(_GRAPH_REGISTER)
        if given != "0" and not self._has_switched_off and _may_have_read_graph_register():
            self._forbid_pages(
                f"NCCL may have read {_GRAPH_REGISTER} already, and would then register pages that"
                " move, so torch_pool uses plain cudaMalloc segments. To get the page pool, call"
                f" enable() before init_process_group(), or start the job with {_GRAPH_REGISTER}=0."
            )
            return
        self._has_switched_off = True
        os.environ[_GRAPH_REGISTER] = "0"
        if given not in (None, "0"):
            self._warn_once(
                f"torch_pool has set {_GRAPH_REGISTER} to 0, because registered pages cannot move."
                " To keep it on, set virtual_memory=off."
            )

    def _follow_hook(self) -> None:
        if hook := _hook_variable():
            self._forbid_pages(
                f"{hook} registers every segment with NCCL, and registered pages cannot move, so"
                " torch_pool uses plain cudaMalloc segments. Unset it to get the page pool."
            )

    def _forbid_pages(self, reason: str) -> None:
        self._forbids_pages = True
        self._warn_once(reason)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


registration = _Registration()


def _may_have_read_graph_register() -> bool:
    """NCCL reads it once, at its first captured collective, or at any if it registers no others."""
    if not _has_used_nccl():
        return False
    return _nccl_variable(_LOCAL_REGISTER) == "0" or native().may_have_captured()


def _has_used_nccl() -> bool:
    import torch.distributed as dist

    if not dist.is_available():
        return False
    groups = dist.distributed_c10d
    # The default group's backend is remembered after the group is destroyed.
    backends = {groups._backend, *(backend for backend, _ in groups._world.pg_map.values())}
    return bool(backends - {None, "gloo"})


def _hook_variable() -> str | None:
    """The variable that turns the hook on, if one does."""
    name = next((name for name in _HOOK_VARIABLES if name in os.environ), None)
    return name if name and os.environ[name].lower() in ("1", "y", "yes", "t", "true") else None


def _nccl_variable(wanted: str) -> str | None:
    """The value that NCCL will find: in the environment, or else in its configuration files."""
    if wanted in os.environ:
        return os.environ[wanted].strip() or None
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in (users_file, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                if name == wanted and value.strip():
                    return value.strip()
    return None
