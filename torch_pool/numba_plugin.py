"""Numba's device arrays, from the pool that tensors use.

Call `numba.cuda.set_memory_manager(NumbaMemoryManager)` before Numba first uses the GPU, or set
NUMBA_CUDA_MEMORY_MANAGER=torch_pool.numba_plugin.
"""

import ctypes
import weakref
from typing import Any

from numba import cuda

from torch_pool._by_hand.device_ptr import DevicePtr
from torch_pool._core.devices import resolve
from torch_pool._errors import WrongKindError

__all__ = ["NumbaMemoryManager"]


class NumbaMemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Pinned and managed memory stay Numba's own."""

    @property
    def interface_version(self) -> int:
        return 1

    def initialize(self) -> None:
        """The pool starts when it is first used."""

    def memalloc(self, size: int) -> Any:
        ordinal = int(self.context.device.id)
        # Numba does not say which stream the array is for, so allocate for the default stream.
        # Numba's own streams are blocking, so they can be made to wait for that one, where the
        # memory's last user may still be running.
        owners = [DevicePtr.alloc(max(size, 1), ordinal, stream=0)]
        resolve(ordinal).core.order_blocking_streams()
        address = ctypes.c_void_p(owners[0].ptr)
        return cuda.MemoryPointer(
            weakref.proxy(self.context), address, size, finalizer=owners.clear
        )

    def get_memory_info(self) -> Any:
        """What is free includes the pool's idle memory, and respects its budget."""
        device = resolve(int(self.context.device.id))
        account = device.core.account()
        total = min(device.core.capacity, account["budget"] or device.core.capacity)
        reach = min(total, account["held_bytes"] + account["device_free_bytes"])
        return cuda.MemoryInfo(free=max(0, reach - account["used_bytes"]), total=total)

    def get_ipc_handle(self, memory: object) -> Any:
        raise WrongKindError(
            "CUDA's IPC handles reject torch_pool's mapped pages; send the array as a tensor"
            " through torch.multiprocessing"
        )


_numba_memory_manager = NumbaMemoryManager
