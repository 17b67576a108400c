"""Which GPUs a process can see, found without starting CUDA, so that it may still `fork`."""

import ctypes
import functools
import os
import subprocess
import sys

_DRIVER = "libcuda.so.1"
_ASK_THE_DRIVER = f"""
import ctypes
driver, count = ctypes.CDLL({_DRIVER!r}), ctypes.c_int(0)
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def missing_cuda() -> str | None:
    """Why this process cannot use a GPU, or None."""
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build"
    if gpu_count() == 0:
        return "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


def gpu_count() -> int:
    """As `torch.cuda.device_count()`, which starts CUDA whenever NVML cannot answer.

    That happens under a `MIG-` identifier, and where NVML is missing. A child process asks then.
    """
    import torch

    if torch.cuda.is_initialized() or not _has_driver() or torch.cuda._device_count_nvml() >= 0:
        return torch.cuda.device_count()
    return _count_in_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _has_driver() -> bool:
    """Loading the library does not start CUDA."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


@functools.cache
def _count_in_a_child(visible_devices: str | None) -> int:
    """The argument is the key of the cache. The child inherits the variable itself."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return int(result.stdout.split()[-1]) if result.returncode == 0 else 0
