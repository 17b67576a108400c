"""CuPy's arrays, from the pool that tensors use."""

from typing import Any

from torch_pool._core.devices import resolve
from torch_pool._loader.extension import native

_PER_THREAD_STREAM = 2


def cupy_allocator(nbytes: int) -> Any:
    """For `cupy.cuda.set_allocator`. It follows CuPy's current device and stream."""
    from cupy import cuda

    ordinal = cuda.runtime.getDevice()
    if nbytes == 0:
        return cuda.MemoryPointer(cuda.UnownedMemory(0, 0, None, ordinal), 0)
    device, stream = resolve(ordinal), cuda.get_current_stream()
    # The per-thread stream has one handle but is a different stream on each thread, so the pool
    # cannot order frees by it. Use the default stream, which is ordered with all of them.
    is_per_thread = stream.ptr == _PER_THREAD_STREAM
    handle = device.core.null_stream() if is_per_thread or not stream.ptr else stream.ptr
    # CuPy destroys a stream when its Python object is dropped, so the memory holds on to `stream`.
    core = native().DevicePtr.allocate(
        device.core, device.positive_bytes_of(nbytes), handle, stream
    )
    if is_per_thread:
        device.core.order_blocking_streams()
    return cuda.MemoryPointer(cuda.UnownedMemory(core.address, nbytes, core, ordinal), 0)
