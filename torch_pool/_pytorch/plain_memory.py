"""Scopes that change where a thread's new tensors go."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch_pool._core.enabled import is_enabled
from torch_pool._loader.extension import native


@contextmanager
def plain_memory() -> Iterator[None]:
    """Give this thread's new tensors ordinary `cudaMalloc` memory.

    For libraries that call `cudaIpcGetMemHandle`, which rejects mapped pages, or that register
    memory for RDMA. It does nothing unless torch_pool is enabled.
    """
    if not is_enabled():
        yield
        return
    before = native().exchange_plain(True)
    try:
        yield
    finally:
        native().exchange_plain(before)
