"""Importing libraries once, in a way that leaves CUDA usable in forked children."""

import ctypes
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterable
from multiprocessing.context import ForkContext, SpawnContext

_CUDA_ERROR_NOT_INITIALIZED = 3


def _driver_has_started() -> bool:
    count = ctypes.c_int()
    result = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    return bool(result != _CUDA_ERROR_NOT_INITIALIZED)


def postpone_cuda() -> None:
    """Keep `torch.cuda.is_available()`, which libraries call as they load, from starting CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def context_with(modules: Iterable[str]) -> ForkContext | SpawnContext:
    """Import `modules`, and return a context whose processes can start CUDA."""
    # Every optimizer imports torch._dynamo on first use.
    for module in dict.fromkeys(["torch._dynamo", *modules]):
        try:
            importlib.import_module(module)
        except Exception as error:  # Only the programs that use it are lost.
            print(f"{module} cannot be imported: {error}", file=sys.stderr)
        if _driver_has_started():
            print(
                f"CUDA had started once {module} was imported, so runs cannot be forked."
                " Each will import its own libraries, which is slower.",
                file=sys.stderr,
            )
            return multiprocessing.get_context("spawn")
    return multiprocessing.get_context("fork")
