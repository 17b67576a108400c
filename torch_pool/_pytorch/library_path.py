"""PyTorch's own way to plug an allocator in."""

from torch_pool._loader.extension import native


def library_path() -> str:
    """The shared library with `torch_pool_malloc` and `torch_pool_free`, compiled if need be.

    It is for `torch.cuda.memory.CUDAPluggableAllocator`. `enable()` does more.

    Raises:
        RuntimeError: with a build of PyTorch that has no CUDA.
    """
    import torch

    if torch.version.cuda is None:
        raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")
    return native().__file__
