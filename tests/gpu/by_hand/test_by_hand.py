"""The cases that every device shares, on the GPU, and the views that need one."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import gibibytes, keep_busy, without_host_wait
from memory_cases import *  # noqa: F403
from memory_cases import contents, used
from support import GIB, MIB, ROOT, python, run

import torch_pool
from torch_pool import CudaContext, DevicePtr, MemoryPool


@pytest.fixture
def device():
    return 0


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    with module.cuda.using_allocator(torch_pool.cupy_allocator):
        yield module


def test_a_tensor_view_shares_and_keeps_the_buffer():
    before = used(0)
    pointer = DevicePtr.alloc(MIB)
    views = [pointer.offset_bytes(8).as_tensor(torch.bfloat16, (2, 3)), torch.from_dlpack(pointer)]
    assert (views[0].data_ptr(), views[1].data_ptr()) == (pointer.ptr + 8, pointer.ptr)
    assert pointer.shared_count == 3
    views[1].fill_(0x40)
    assert contents(pointer, 2) == b"@@"
    with pytest.raises(torch_pool.OutOfBoundsError):
        pointer.as_tensor("float32", MIB // 4 + 1)
    with pytest.raises(torch_pool.InvalidPointerError, match="not aligned"):
        pointer.offset_bytes(1).as_tensor("float32")
    del pointer
    assert (views[0].tolist(), used(0) - before) == ([[3.0] * 3] * 2, MIB)
    views.clear()
    assert used(0) == before


def test_a_pointer_from_a_tensor_keeps_its_storage():
    tensor = torch.arange(8, dtype=torch.uint8, device="cuda")
    pointer = DevicePtr.from_tensor(tensor[2:6])
    with pytest.raises(torch_pool.WrongKindError, match="not contiguous"):
        DevicePtr.from_tensor(tensor[::2])
    with pytest.raises(torch_pool.InvalidSizeError):
        DevicePtr.from_tensor(tensor[:0])
    with pytest.raises(torch_pool.WrongKindError, match="cuda:0"):
        pointer.copy_linear_from_host(tensor)
    del tensor
    _other = torch.zeros(8, dtype=torch.uint8, device="cuda")
    assert contents(pointer) == bytes([2, 3, 4, 5])


def test_a_queued_copy_outlives_both_of_its_ends():
    result = torch.zeros(MIB, dtype=torch.uint8).pin_memory()
    source, pointer = torch.ones(MIB, dtype=torch.uint8).pin_memory(), DevicePtr.alloc(MIB)
    pointer.as_tensor().fill_(0)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), without_host_wait(1):
        pointer.copy_linear_from_host_async(source)
        pointer.copy_linear_to_host_async(result)
        ends = source.data_ptr(), pointer.ptr
        del source, pointer
        with torch.cuda.stream(torch.cuda.default_stream()):
            others = torch.zeros(MIB, dtype=torch.uint8).pin_memory(), DevicePtr.alloc(MIB)
        assert others[0].data_ptr() != ends[0]
        assert others[1].ptr != ends[1]
    stream.synchronize()
    assert result.all()


def test_record_stream_on_a_view_protects_the_buffer():
    side = torch.cuda.Stream()
    view = DevicePtr.alloc("8MiB").offset_bytes(512).as_tensor()
    with torch.cuda.stream(side):
        keep_busy(0.5)
    view.record_stream(side)
    del view
    assert torch_pool.stats().pending_bytes == 8 * MIB


def test_asynchronous_copies_can_be_captured():
    pointer, host = DevicePtr.alloc(4), MemoryPool("host", MIB).allocate(4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pointer.copy_linear_from_host_async(host)
        with pytest.raises(torch_pool.Error, match="graph capture"):
            pointer.copy_linear_from_host(b"four")
    host.numpy()[:] = list(b"late")
    graph.replay()
    assert contents(pointer) == b"late"


def test_a_driver_failure_has_its_name():
    context = CudaContext()
    with ThreadPoolExecutor(1) as fresh, pytest.raises(torch_pool.DriverError, match="CUDA_ERROR_"):
        fresh.submit(context.__exit__).result()


def test_the_context_is_pytorchs_own():
    def current():
        handle = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle))
        return handle.value

    def around_a_block():
        before = current()
        with context:
            inside = current()
        return before, inside, current()

    context = CudaContext(torch.device("cuda", 0))
    torch.ones(1, device="cuda")
    assert current() == context.handle
    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(around_a_block).result() == (None, context.handle, None)
    assert context.total_bytes == torch.cuda.mem_get_info()[1]


def test_a_stream_destroyed_with_work_and_frees_pending():
    context = CudaContext()
    stream = context.create_stream(priority=-1)
    shared, freed_later = torch.ones(MIB, device="cuda"), torch.ones(MIB, device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream().cuda_stream == stream.handle
        keep_busy(0.3)
        total = shared.sum() + freed_later.sum()
    shared.record_stream(stream)
    freed_later.record_stream(stream)
    del shared
    context.close()
    del freed_later, stream, context
    _reused = [torch.zeros(MIB, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    assert total.item() == 2 * MIB


def test_device_and_unified_allocations_are_tensors():
    unified = CudaContext().alloc_unified(4, "int64")
    piece = MemoryPool("device", MIB).alloc_device(4, torch.int64)
    unified.as_tensor().copy_(torch.from_dlpack(piece).fill_(7))
    torch.cuda.synchronize()
    assert unified.numpy().tolist() == [7] * 4


def test_the_classes_work_beside_the_stock_allocator():
    code = """
    import torch, torch_pool
    context = torch_pool.CudaContext(0, "yield")
    with torch.cuda.stream(context.create_stream()):
        kept = torch_pool.MemoryPool(size="8MiB").alloc_device(4, "int32").as_tensor().fill_(2)
        pointer = torch_pool.DevicePtr.from_tensor(kept + 1)
        pointer.copy_linear_to_host_async(host := context.alloc_pinned(4, "int32"))
    torch.cuda.synchronize()
    print(host.numpy().sum(), context.flags & 7, torch.cuda.get_allocator_backend())
    """
    result = python(code)
    assert result.stdout + result.stderr == "12 2 native\n"


def test_cupy_uses_what_pytorch_freed_under_one_budget(cupy):
    torch_pool.enable(budget="16GiB")
    gibibytes(10).zero_()
    array = cupy.ones(10 * GIB, cupy.uint8)
    assert (int(array[-1]), cupy.empty(0).size) == (1, 0)
    assert torch.cuda.max_memory_reserved() < 10.1 * GIB
    with pytest.raises(torch_pool.BudgetExceeded):
        cupy.empty(7 * GIB, cupy.uint8)
    del array
    assert gibibytes(15).numel() == 15 * GIB


def test_cupy_frees_in_the_order_of_its_stream(cupy):
    torch_pool.enable(budget="96MiB")
    result, stream = cupy.zeros(1, cupy.uint8), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        array = cupy.ones(64 * MIB, cupy.uint8)
        keep_busy(0.5)
        result[:] = array[:1]
    del array, stream
    torch.zeros(64 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    assert int(result[0]) == 1
    with cupy.cuda.Stream.ptds:
        assert int(cupy.arange(4).sum()) == 6


def test_cupy_views_keep_an_allocation_that_was_freed(cupy):
    pool = MemoryPool("device", MIB)
    allocation = pool.allocate(4, "float16")
    array = cupy.asarray(allocation)
    assert (array.dtype, array.data.ptr) == (cupy.float16, allocation.ptr)
    allocation.deallocate()
    del allocation
    assert pool.used_bytes == 512
    del array
    gc.collect()
    assert pool.used_bytes == 0


def test_the_kernel_example(cupy):
    output = run(sys.executable, ROOT / "examples/kernel_on_a_pointer.py").stdout
    assert output.endswith("doubled: [1992.0, 1994.0, 1996.0, 1998.0]\n")


def test_numba_draws_on_the_pool():
    pytest.importorskip("numba.cuda")
    code = """
    import numpy, pytest, torch, torch_pool
    from numba import cuda
    torch_pool.enable(budget="4GiB")
    torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
    large, stream = cuda.device_array(3 << 30, numpy.uint8), cuda.stream()
    small = cuda.to_device(numpy.arange(4), stream)[1:]
    free = cuda.current_context().get_memory_info().free
    print(small.copy_to_host().sum(), torch.cuda.memory_allocated() >> 30, round(free / 2**30))
    with pytest.raises(torch_pool.WrongKindError):
        large.get_ipc_handle()
    del large
    print(torch.cuda.memory_allocated())
    """
    result = python(code, env={"NUMBA_CUDA_MEMORY_MANAGER": "torch_pool.numba_plugin"})
    assert result.stdout == "6 3 1\n512\n"
