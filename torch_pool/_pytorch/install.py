"""Taking the place of PyTorch's allocator, before CUDA has started or after."""

import contextlib
import warnings

from torch_pool._core import nccl
from torch_pool._core.objects import instances_of
from torch_pool._loader.extension import native


def install() -> None:
    import torch

    class PagePool(torch.cuda.memory.CUDAPluggableAllocator):
        def __init__(self) -> None:
            self._allocator = native().allocator()

    allocator = PagePool()
    if native().stock_is_in_use():
        _take_over()
    else:
        torch.cuda.memory.change_current_allocator(allocator)
        native().finish_install()


def _take_over() -> None:
    import torch

    if torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "torch_pool cannot be enabled in a forked child of a process that has used CUDA."
            " Use the 'spawn' start method."
        )
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "torch_pool cannot be enabled while a CUDA graph is being captured."
            " Call torch_pool.enable() before or after that."
        )
    is_native = torch.cuda.get_allocator_backend() == "native"
    was_recording = is_native and torch._C._cuda_isHistoryEnabled()
    native().take_over()
    native().finish_install()
    _adopt_storages()
    nccl.registration.note_late_start()
    if was_recording:
        warnings.warn(
            "PyTorch's memory history does not cover torch_pool's tensors until you call"
            " torch.cuda.memory._record_memory_history() again.",
            stacklevel=4,
        )


def _adopt_storages() -> None:
    """An old storage remembers its allocator, and would ask that one when it is resized.

    `torch.compile` also expects its graphs' outputs to be freed through the current allocator.
    """
    import torch

    for each in instances_of(torch.Tensor, torch.UntypedStorage):
        # Sparse and wrapped tensors have no storage.
        with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
            # The reference keeps the storage, even if another thread gives the tensor a new one.
            is_tensor = issubclass(type(each), torch.Tensor)
            storage = torch.Tensor.untyped_storage(each) if is_tensor else each
            native().adopt_storage(storage._cdata)
