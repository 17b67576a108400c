"""Gives plain memory to the libraries that call `cudaIpcGetMemHandle` on PyTorch's tensors.

The custom all-reduce of vLLM, which SGLang and others have adopted, exports every tensor that it
sees in a CUDA graph. That fails on mapped pages. These libraries take memory to be plain unless
the environment turns `expandable_segments` on, and some then never check.

Writing that into the environment would not help. Not every all-reduce has another way, and
torch_memory_saver and vLLM's KV connectors refuse to start, in child processes too. So the memory
is made to match the environment instead, from when such an all-reduce is imported.
"""

import os
import sys
import warnings

from torch_pool._loader.extension import native

_MODULE = "custom_all_reduce"


class _ImportWatcher:
    """A finder for `sys.meta_path` that finds nothing."""

    def __init__(self) -> None:
        self._has_switched = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._has_switched or name.rpartition(".")[2] != _MODULE:
            return
        if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
            return
        self._has_switched = True
        native().use_plain_outside_regions()
        warnings.warn(
            f"{name} exports tensors with cudaIpcGetMemHandle, which rejects mapped pages, so"
            " torch_pool now uses plain cudaMalloc segments outside regions. If that all-reduce is"
            " off, or works with expandable segments, set"
            " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to keep the page pool.",
            stacklevel=1,
        )


def watch_for_legacy_ipc() -> None:
    """Covers the modules that are imported already, and those that come later."""
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    for name in list(sys.modules):
        watcher.find_spec(name)
