"""Whether `enable()` has run, for the features that depend on it."""

_enabled = False


def mark_enabled() -> None:
    global _enabled
    _enabled = True


def is_enabled() -> bool:
    """Whether torch_pool is this process's CUDA allocator."""
    return _enabled


def require_enabled() -> None:
    if not is_enabled():
        raise RuntimeError(
            "torch_pool is not enabled: call torch_pool.enable() first, or set TORCH_POOL=1"
        )
