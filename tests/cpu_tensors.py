"""Gives CPU tensors their memory from the pool of a simulated device, behind the gate."""

import contextlib
import ctypes

import torch

from torch_pool._debugging.foreign_calls import watch_foreign_calls
from torch_pool._loader.extension import native

ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# PyTorch keeps a few tensors for good, so this outlives every test.
OWNERS = {}


@FREE
def free(address):
    OWNERS.pop(address).free(address)


@contextlib.contextmanager
def cpu_tensors_on(device, library):
    """`library` is the path of cpu_allocator.cpp, compiled."""
    memory = native().MemoryManager(device._device.core)

    @ALLOCATE
    def allocate(size):
        try:
            address = memory.allocate(size, 0)
        except torch.OutOfMemoryError:
            return None
        OWNERS[address] = memory
        return address

    native().offload_cpu_tensors(device._device.core)
    with _routed(library, allocate, free):
        yield


@contextlib.contextmanager
def checked_cpu_tensors_on(device, library):
    """The same in the debugging mode, which stays on for the rest of the process."""
    native().offload_cpu_tensors(device._device.core)
    native().start_debugging()
    watch_foreign_calls()
    with _routed(library, ALLOCATE(native().allocate_checked), free_checked):
        yield


@FREE
def free_checked(address):
    native().free_checked(address)


@contextlib.contextmanager
def _routed(library, allocate, free):
    route, threads = ctypes.CDLL(library).route, torch.get_num_threads()
    torch.set_num_threads(1)  # Its other threads would wait for the GIL to allocate.
    route(allocate, free)
    try:
        yield
    finally:
        route(None, free)
        torch.set_num_threads(threads)
