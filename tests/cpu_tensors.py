"""Gives CPU tensors their memory from the pool of a simulated device, behind the gate."""

import contextlib
import ctypes

import torch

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
    route, memory = ctypes.CDLL(library).route, native().MemoryManager(device._device.core)

    @ALLOCATE
    def allocate(size):
        try:
            address = memory.allocate(size, 0)
        except torch.OutOfMemoryError:
            return None
        OWNERS[address] = memory
        return address

    native().offload_cpu_tensors(device._device.core)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Its other threads would wait for the GIL to allocate.
    route(allocate, free)
    try:
        yield
    finally:
        route(None, free)
        torch.set_num_threads(threads)
