"""Memory by hand, on any device. The modules that import these tests say which, in `device`."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import numpy as np
import pytest
import torch
from support import GIB, MIB

import torch_pool
from torch_pool import ContextFlags, CudaContext, DevicePtr, MemoryPool


def used(device):
    gc.collect()
    return torch_pool.guard(device).stats().used_bytes


def contents(pointer, size=None):
    buffer = bytearray(size or pointer.nbytes)
    pointer.copy_linear_to_host(buffer)
    return bytes(buffer)


def test_a_buffer_goes_with_its_last_pointer(device):
    before = used(device)
    pointer = DevicePtr.alloc("1MiB", device)
    middle = pointer.offset_bytes(1000)
    assert (middle.ptr - pointer.ptr, middle.nbytes, middle.device) == (1000, MIB - 1000, 0)
    assert pointer.shared_count == 2
    del pointer
    assert (middle.shared_count, used(device) - before) == (1, MIB)
    del middle
    assert used(device) == before


def test_pointers_compare_by_buffer_and_offset(device):
    pointer, other = DevicePtr.alloc(100, device), DevicePtr.alloc(100, device)
    same = [pointer.offset_bytes(60).offset_bytes(-60), copy.copy(pointer), copy.deepcopy(pointer)]
    assert {*same, pointer} == {pointer}
    assert pointer.shared_count == 4
    assert pointer not in (other, pointer.offset_bytes(1), pointer.ptr)
    assert f"{pointer.ptr:#x} + 7 of 100 bytes" in repr(pointer.offset_bytes(7))
    assert pointer.offset_bytes(100).nbytes == 0
    for step in (-1, 101, 1 << 70):
        with pytest.raises(torch_pool.OutOfBoundsError, match=f"a step of {step} bytes"):
            pointer.offset_bytes(step)
    with pytest.raises(TypeError, match=r"DevicePtr\.alloc"):
        DevicePtr(pointer.ptr, 100)


def test_copies_take_bytes_arrays_and_tensors(device):
    pointer, other = DevicePtr.alloc(16, device), DevicePtr.alloc(16, device)
    pointer.copy_linear_from_host(b"0123456789abcdef")
    pointer.offset_bytes(2).copy_linear_from_host(np.full((1, 2), ord("x"), np.uint8))
    other.copy_linear_from_device(pointer)
    other.copy_linear_from_device(other.offset_bytes(14), 2)
    assert contents(other) == b"efxx456789abcdef"
    values, back = torch.arange(8, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.bfloat16)
    pointer.copy_linear_from_host(values)
    pointer.offset_bytes(8).copy_linear_to_host(back)
    assert back.tolist() == [4, 5, 6, 7]


def test_a_bad_copy_changes_nothing(device):
    pointer = DevicePtr.alloc(16, device)
    pointer.copy_linear_from_host(bytes(range(16)))
    end = pointer.offset_bytes(12)
    bounds, kind = torch_pool.OutOfBoundsError, torch_pool.WrongKindError
    for error, cause, call, *arguments in [
        (bounds, "destination has 4", end.copy_linear_from_host, bytes(5)),
        (bounds, "source has 4", end.copy_linear_to_host, bytearray(5)),
        (bounds, "source has 4", pointer.copy_linear_from_device, end, 5),
        (bounds, "destination has 4", end.copy_linear_from_device, pointer, 5),
        (bounds, "overlap", pointer.copy_linear_from_device, pointer.offset_bytes(1), 4),
        (kind, "read-only", pointer.copy_linear_to_host, bytes(4)),
        (kind, "not contiguous", pointer.copy_linear_from_host, np.zeros(4)[::2]),
        (kind, "not contiguous", pointer.copy_linear_from_host, torch.zeros(4)[::2]),
        (kind, "not list", pointer.copy_linear_from_host, [1]),
        (kind, "pageable", pointer.copy_linear_from_host_async, bytes(4)),
        (kind, "pageable", pointer.copy_linear_to_host_async, bytearray(4)),
        (kind, "not cpu", DevicePtr.from_tensor, torch.zeros(4)),
        (torch_pool.InvalidSizeError, "zero", pointer.copy_linear_from_host, b""),
        (torch_pool.InvalidSizeError, "negative", pointer.copy_linear_from_device, end, -1),
        (TypeError, "not int", pointer.copy_linear_from_device, end.ptr, 1),
    ]:
        with pytest.raises(error, match=cause):
            call(*arguments)
    assert contents(pointer) == bytes(range(16))


def test_asynchronous_copies_use_pinned_memory_and_a_stream(device):
    context = CudaContext(device)
    stream, pool = context.create_stream(), MemoryPool("host", "1MiB", device)
    source, target = pool.alloc_host(100, "int32"), context.alloc_pinned(100, np.int32)
    source.numpy()[:] = range(100)
    pointer = DevicePtr.alloc(400, device)
    pointer.copy_linear_from_host_async(source, stream)
    source.deallocate()
    pointer.copy_linear_to_host_async(target.numpy(), stream)
    stream.synchronize()
    assert target.as_tensor().tolist() == list(range(100))
    assert (pool.used_bytes, pointer.shared_count) == (0, 1)


@pytest.mark.parametrize("size", [0, -1, 1 << 64, "0GiB"])
def test_sizes_that_cannot_be(device, size):
    pool, context = MemoryPool("device", MIB, device), CudaContext(device)
    calls = [lambda: DevicePtr.alloc(size, device), lambda: MemoryPool("host", size, device)]
    calls += [lambda: torch_pool.MemoryManager(device).d_malloc(size)]
    if isinstance(size, int):
        calls += [lambda: pool.allocate(size), lambda: context.alloc_unified(size)]
        calls += [lambda: pool.allocate(1 << 58, torch.float64)]
    for call in calls:
        with pytest.raises(torch_pool.InvalidSizeError):
            call()
    assert pool.used_bytes == 0


def test_everything_is_under_one_budget(device):
    torch_pool.guard(device).budget = "1GiB"
    _kept = MemoryPool.with_size("800MiB", "device", device)
    context = CudaContext(device)
    for call in (
        lambda: DevicePtr.alloc(GIB // 2, device),
        lambda: MemoryPool("device", GIB // 2, device),
        lambda: context.alloc_device(GIB // 8, "float32"),
    ):
        with pytest.raises(torch_pool.BudgetExceeded) as caught:
            call()
        assert isinstance(caught.value, torch.OutOfMemoryError)
    with pytest.raises(torch_pool.OutOfMemoryError, match="unified"):
        context.alloc_unified(GIB // 2)
    with pytest.raises(torch_pool.OutOfMemoryError, match="The host is out of memory"):
        MemoryPool("host", "100TiB", device)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_fixed_pool_counts_elements_and_merges_free_neighbours(device, kind):
    pool = MemoryPool(kind, "3MiB", device)
    first, second, third = (pool.allocate(MIB // 4, torch.float32) for _ in range(3))
    assert (first.nbytes, len(first), first.dtype, first.kind) == (
        MIB,
        MIB // 4,
        torch.float32,
        kind,
    )
    assert (pool.size, pool.free_bytes, pool.kind, pool.device) == (3 * MIB, 0, kind, 0)
    first.deallocate()
    del third
    with pytest.raises(torch_pool.OutOfMemoryError, match="largest free block is 1024") as caught:
        pool.allocate(2 * MIB)
    assert (caught.value.requested, pool.largest_free_bytes) == (2 * MIB, MIB)
    with second:
        assert "1.00 MiB used" in repr(pool)
    assert pool.allocate(3 * MIB).count == 3 * MIB
    assert all(each.ptr % 256 == 0 for each in [pool.allocate(size) for size in (1, 3, 257)])
    with pytest.raises(torch_pool.InvalidPointerError, match="freed already"):
        first.deallocate()
    with pytest.raises(torch_pool.ClosedError):
        first.as_tensor()
    assert "freed" in repr(first)


def test_an_allocation_keeps_its_slab_alive(device):
    before = used(device)
    with MemoryPool(size="8MiB", device=device) as pool:
        allocation = pool.alloc_device(4)
    with pytest.raises(torch_pool.ClosedError):
        pool.allocate(1)
    pointer = allocation.device_ptr()
    allocation.deallocate()
    pointer.copy_linear_from_host(b"kept")
    assert (contents(pointer), used(device) - before) == (b"kept", 8 * MIB)
    del pointer
    assert used(device) == before


def test_the_wrong_kind_of_memory(device):
    on_device, on_host = MemoryPool("device", MIB, device), MemoryPool("host", MIB, device)
    for call in (
        lambda: on_device.alloc_host(1),
        lambda: on_host.alloc_device(1),
        lambda: on_device.allocate(1).numpy(),
        lambda: on_host.allocate(1).device_ptr(),
        lambda: DevicePtr.alloc(1, device).copy_linear_from_host(on_device.allocate(1)),
        lambda: MemoryPool("pinned", MIB, device),
        lambda: MemoryPool("device", MIB, device, write_combined=True),
    ):
        with pytest.raises(torch_pool.WrongKindError):
            call()
    with pytest.raises(TypeError, match="not a type of element"):
        on_host.allocate(1, "cuda")
    assert not hasattr(on_host.allocate(1), "__cuda_array_interface__")


@pytest.mark.parametrize("flags", [{}, {"write_combined": True}, {"portable": 0, "mapped": 0}])
def test_host_views_share_and_keep_the_memory(device, flags):
    pool = MemoryPool.with_size(MIB, "host", device, **flags)
    allocation = pool.alloc_host(6, float)
    array, tensor = np.asarray(allocation), allocation.as_tensor((-1, 3))
    assert array.ctypes.data == tensor.data_ptr() == allocation.ptr
    assert np.from_dlpack(allocation).ctypes.data == allocation.ptr
    with pytest.raises(torch_pool.OutOfBoundsError):
        allocation.numpy(7)
    with pytest.raises(torch_pool.InvalidSizeError):
        allocation.as_tensor((0, 2))
    allocation.deallocate()
    array[:] = range(6)
    assert (tensor.dtype, tensor[1].tolist(), pool.used_bytes) == (torch.float64, [3, 4, 5], 512)
    del array, tensor
    assert pool.used_bytes == 0


def test_the_way_to_wait_is_set_and_read_back(device):
    always = ContextFlags.MAP_HOST | ContextFlags.LMEM_RESIZE_TO_MAX
    observer = CudaContext(device)
    for given, expected in [
        (ContextFlags.SCHED_SPIN | ContextFlags.MAP_HOST, ContextFlags.SCHED_SPIN),
        ("blocking_sync", ContextFlags.SCHED_BLOCKING_SYNC),
        (None, ContextFlags.SCHED_BLOCKING_SYNC),
        (2, ContextFlags.SCHED_YIELD),
        (always, ContextFlags.SCHED_AUTO),
    ]:
        assert CudaContext(device, given).flags == observer.flags == expected | always
    for given in (3, 64, -1, "busy"):
        with pytest.raises(ValueError, match="one way to wait"):
            CudaContext(device, given)


def test_a_context_and_its_streams(device):
    context = CudaContext(device)
    assert (context.device_id, context.handle) == (0, CudaContext(device).handle)
    assert context.created_at <= datetime.now(timezone.utc)
    assert 0 < context.free_bytes <= context.total_bytes >= context.used_bytes
    urgent, usual = context.create_stream(-(1 << 40), non_blocking=False), context.create_stream()
    assert -100 < urgent.priority < usual.priority == 0
    assert (urgent.non_blocking, usual.non_blocking) == (False, True)
    assert context.streams == (urgent, usual)
    urgent.destroy()
    urgent.destroy()
    assert context.streams == (usual,)
    with context as entered:
        kept = entered.alloc_device(4, stream=usual).device_ptr()
        context.synchronize()
        context.close()
    assert (context.closed, context.streams, usual.destroyed) == (True, (), True)
    assert "closed" in repr(context)
    assert "destroyed" in repr(usual)
    for call in (
        context.synchronize,
        context.create_stream,
        context.__enter__,
        usual.synchronize,
        lambda: context.alloc_pinned(1),
        lambda: context.flags,
        lambda: DevicePtr.alloc(1, device, usual),
    ):
        with pytest.raises(torch_pool.ClosedError):
            call()
    kept.copy_linear_from_host(b"fine")
    assert contents(kept) == b"fine"


def test_unified_memory_has_both_sides(device):
    allocation = CudaContext(device).alloc_unified(4)
    allocation.numpy()[:] = list(b"both")
    assert (allocation.kind, contents(allocation.device_ptr())) == ("unified", b"both")


def test_the_manager_refuses_pointers_that_are_not_its_own(device):
    memory, foreign = torch_pool.MemoryManager(device), DevicePtr.alloc(1, device)
    address = memory.d_malloc(1, CudaContext(device).create_stream())
    memory.d_free(address)
    for wrong in (0, address, foreign.ptr):
        with pytest.raises(torch_pool.InvalidPointerError):
            memory.d_free(wrong)


def test_threads_share_the_classes(device):
    context, pool = CudaContext(device), MemoryPool("device", "4MiB", device)

    def work(number):
        with context:
            stream = context.create_stream()
            for size in range(1, 60):
                pointer = pool.allocate(1000 * size, stream=stream).device_ptr()
                pointer.copy_linear_from_host(bytes([number]) * size, stream)
                assert contents(pointer, size) == bytes([number]) * size

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))
    assert (pool.used_bytes, len(context.streams)) == (0, 8)


def test_paused_memory_comes_back_at_its_address(device):
    with torch_pool.region("by hand"):
        pointer = DevicePtr.alloc("8MiB", device)
    pointer.copy_linear_from_host(b"asleep")
    assert torch_pool.pause("by hand", device=device) == 8 * MIB
    with pytest.raises(torch_pool.PauseError, match="paused"):
        contents(pointer)
    assert torch_pool.resume("by hand", device=device, free_host_memory=True) == 8 * MIB
    assert contents(pointer, 6) == b"asleep"
