"""Memory is not reused while a view of it, however it was made, is read on another stream."""

import pytest
import torch
from gpu_support import keep_busy, mebibytes
from support import MIB, python

from torch_pool import DevicePtr, MemoryPool

SIZE = 64


def source_of(kind):
    """A function that returns new memory, and fills it with a value on the current stream."""
    pool = MemoryPool("device", 2 * SIZE * MIB) if "piece" in kind else None

    def make(value):
        if kind == "borrowed tensor":
            return DevicePtr.from_tensor(mebibytes(SIZE, value)).offset_bytes(0)
        memory = DevicePtr.alloc(SIZE * MIB) if pool is None else pool.allocate(SIZE * MIB)
        view = memory.as_tensor().fill_(value)
        return DevicePtr.from_tensor(view) if kind == "borrowed piece" else memory

    return make


@pytest.fixture(params=["pointer", "borrowed tensor", "piece", "borrowed piece"])
def make(request):
    return source_of(request.param)


@pytest.fixture
def result():
    return mebibytes(SIZE, 0)


def overwrite_what_is_free(make):
    _others = [make(2), make(2)]
    torch.cuda.synchronize()


@pytest.mark.parametrize("way", ["as_tensor", "dlpack", "array interface"])
def test_a_view_for_pytorch(make, result, way):
    memory, side = make(1), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        if way == "array interface":
            view = torch.as_tensor(memory, device="cuda")
        else:
            view = memory.as_tensor() if way == "as_tensor" else torch.from_dlpack(memory)
        keep_busy(0.1)
        result.copy_(view)
    del memory, view
    overwrite_what_is_free(make)
    assert result.eq(1).all()


def test_a_stream_that_dlpack_names_but_is_not_current(make, result):
    memory, side = make(1), torch.cuda.Stream()
    view = torch.from_dlpack(memory.__dlpack__(stream=side.cuda_stream))
    with torch.cuda.stream(side):
        keep_busy(0.1)
        result.copy_(view)
    del memory, view
    overwrite_what_is_free(make)
    assert result.eq(1).all()


@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_a_view_for_cupy_whose_stream_is_dropped_first(make, result, way):
    cupy = pytest.importorskip("cupy")
    memory, stream = make(1), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with stream:
        array = getattr(cupy, way)(memory)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy(0.1)
    target = cupy.cuda.UnownedMemory(result.data_ptr(), result.nbytes, result)
    cupy.cuda.MemoryPointer(target, 0).copy_from_device_async(array.data, result.nbytes, stream)
    del stream
    del memory, array
    overwrite_what_is_free(make)
    assert result.eq(1).all()


def test_a_view_for_numba_of_memory_from_a_side_stream():
    pytest.importorskip("numba.cuda")
    code = """
    import torch, torch_pool
    from numba import cuda
    torch_pool.enable()
    size, side = 64 << 20, torch.cuda.Stream()
    result = torch.zeros(size, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(1)
    with torch.cuda.stream(side):
        pointer = torch_pool.DevicePtr.from_tensor(torch.ones_like(result))
    torch.cuda.synchronize()
    target, stream = cuda.as_cuda_array(result), cuda.stream()
    with torch.cuda.stream(side):
        array = cuda.as_cuda_array(pointer, sync=False)
    handle = getattr(stream.handle, "value", stream.handle)
    with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
        torch.cuda._sleep(400_000_000)
    target.copy_to_device(array, stream)
    del pointer, array
    with torch.cuda.stream(side):
        other = torch.full_like(result, 2)
    torch.cuda.synchronize()
    print(result.max().item())
    """
    assert python(code).stdout == "1\n"


def test_a_view_of_a_tensor_from_the_stock_allocator():
    code = """
    import torch, torch_pool
    result = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    pointer = torch_pool.DevicePtr.from_tensor(torch.ones_like(result))
    with torch.cuda.stream(torch.cuda.Stream()):
        view = pointer.as_tensor()
        torch.cuda._sleep(400_000_000)
        result.copy_(view)
    del pointer, view
    other = torch.full_like(result, 2)
    torch.cuda.synchronize()
    print(result.max().item(), torch.cuda.get_allocator_backend())
    """
    assert python(code).stdout == "1 native\n"
