"""A CUDA allocator for PyTorch that moves idle pages to where they are needed."""

from torch_pool._enable import enable, is_enabled
from torch_pool._enable import enable_from_environment as _enable_from_environment
from torch_pool._scopes import plain_memory
from torch_pool._stats import Stats, stats, summary

__version__ = "0.1.0"
__all__ = ["Stats", "enable", "is_enabled", "plain_memory", "stats", "summary"]

# PyTorch's entry point does this too, but not from a checkout or with autoloading turned off.
_enable_from_environment()
