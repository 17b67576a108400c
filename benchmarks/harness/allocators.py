"""The allocators that are compared, and the environment that selects each."""

import importlib.util
import os

CACHING = "caching"
EXPANDABLE = "expandable_segments"
ASYNC = "cudaMallocAsync"
RMM = "RMM pool"
POOL = "torch_pool"
# Only the benchmark of that name has it.
DEBUG = "debug=on"

_VARIABLES: dict[str, dict[str, str]] = {
    CACHING: {},
    EXPANDABLE: {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ASYNC: {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    RMM: {},
    POOL: {"TORCH_POOL": "1"},
}


def available() -> list[str]:
    """RMM joins if it is installed."""
    return [name for name in _VARIABLES if name != RMM or importlib.util.find_spec("rmm")]


def environment_for(allocator: str) -> dict[str, str]:
    """This process's environment, with its own choice of allocator replaced."""
    chosen = ("TORCH_POOL", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return {k: v for k, v in os.environ.items() if k not in chosen} | _VARIABLES[allocator]
