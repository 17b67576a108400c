"""What NVIDIA's management library says about the GPUs. It creates no CUDA context."""

import ctypes
import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    uuid: str  # Without the `GPU-` or `MIG-` before it.
    index: int | None
    name: str | None
    capacity: int
    used: int | None


class _Memory(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ulonglong) for name in ("total", "free", "used")]


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return library if library.nvmlInit_v2() == 0 else None


def _call(name: str, *arguments: object) -> bool:
    function = getattr(_library(), name, None)
    return function is not None and function(*arguments) == 0


def whole_gpus() -> list[Gpu]:
    """In the order of `nvidia-smi`. Empty without the library."""
    count, found = ctypes.c_uint(), []
    _call("nvmlDeviceGetCount_v2", ctypes.byref(count))
    for index in range(count.value):
        handle = ctypes.c_void_p()
        if _call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle)):
            found.append(_describe(handle, index))
    return found


def mig_slice(uuid: str) -> Gpu | None:
    handle = ctypes.c_void_p()
    exists = _call("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}".encode(), ctypes.byref(handle))
    return _describe(handle, None) if exists else None


def _describe(handle: ctypes.c_void_p, index: int | None) -> Gpu:
    def text(call: str) -> str:
        buffer = ctypes.create_string_buffer(96)
        _call(call, handle, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    memory = _Memory()
    is_known = _call("nvmlDeviceGetMemoryInfo", handle, ctypes.byref(memory))
    uuid, name = text("nvmlDeviceGetUUID").partition("-")[2], text("nvmlDeviceGetName")
    return Gpu(uuid, index, name or None, memory.total, memory.used if is_known else None)
