"""Statistics, limits and running out."""

import contextlib
import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import capped, gibibytes, mebibytes, without_host_wait
from support import GIB, MIB, python

import torch_pool


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_pytorchs_statistics_are_true(api):
    live, held = api.memory_allocated(), api.memory_reserved()
    tensor = gibibytes(1)
    assert api.memory_allocated() == live + GIB
    del tensor
    assert api.memory_allocated() == live
    assert api.max_memory_allocated() == live + GIB
    assert GIB <= api.memory_reserved() == api.max_memory_reserved() <= held + GIB
    assert api.memory_stats()["allocated_bytes.large_pool.freed"] == GIB
    api.empty_cache()
    api.reset_peak_memory_stats()
    api.reset_accumulated_memory_stats()
    assert api.max_memory_reserved() <= held
    assert api.memory_stats()["allocated_bytes.all.freed"] == 0


def test_our_statistics_agree_with_pytorchs():
    _kept = [mebibytes(3), mebibytes(0.001)]
    stats = torch_pool.stats()
    assert stats == torch_pool.stats(0) == torch_pool.stats("cuda:0")
    assert stats.live_bytes == torch.cuda.memory_allocated()
    assert stats.held_bytes == torch.cuda.memory_reserved()
    assert stats.stranded_bytes == stats.held_bytes - stats.live_bytes > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.live_bytes = 0
    with pytest.raises(ValueError, match="no GPU 99"):
        torch_pool.stats(99)
    assert "stranded" in torch_pool.summary()
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_running_out_raises_pytorchs_error_and_the_job_goes_on():
    total = torch.cuda.mem_get_info()[1]
    opening = r"^CUDA out of memory\. Tried to allocate [\d.]+ GiB\. GPU 0 has a total capacity of"
    with pytest.raises(torch.OutOfMemoryError, match=opening):
        torch.empty(total - MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        torch.empty(1 << 60, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_stats()["num_ooms"] == 2
    assert mebibytes(8, 1).sum().item() == 8 * MIB


def test_the_memory_fraction_caps_what_is_held():
    tensors = []
    with capped(4 * GIB):
        assert torch.cuda.get_per_process_memory_fraction() < 1
        with pytest.raises(torch.OutOfMemoryError, match="allowed"):
            tensors.extend(mebibytes(64) for _ in range(65))
    assert len(tensors) >= 62
    assert torch.cuda.max_memory_reserved() <= 4 * GIB


def test_a_small_survivor_does_not_pin_a_large_block():
    with capped(16 * GIB):
        gibibytes(10)
        survivor = mebibytes(16, 5)
        gibibytes(10).zero_()
    assert survivor.eq(5).all()


def test_scattered_memory_serves_a_large_request_while_the_gpu_is_busy():
    with capped(16 * GIB):
        tensors = [mebibytes(1024, value) for value in range(15)]
        del tensors[::2]
        with without_host_wait():
            large = mebibytes(7 * 1024, 99)
        tensors.append(large)
        found = [[value.item() for value in tensor.aminmax()] for tensor in tensors]
    assert found == [[value, value] for value in (*range(1, 15, 2), 99)]
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


def test_a_steady_loop_makes_no_driver_call():
    def step():
        return [gibibytes(4) for _ in range(3)]

    step()
    calls = torch_pool.stats().driver_calls
    for _ in range(20):
        step()
    assert torch_pool.stats().driver_calls == calls


def test_cudnn_benchmarking_respects_the_cap():
    images = torch.randn(32, 64, 224, 224, device="cuda")
    convolution = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
    with torch.no_grad(), capped(2 * GIB), torch.backends.cudnn.flags(True, benchmark=True):
        result = convolution(images)[:1].cpu()
    assert torch.cuda.max_memory_reserved() <= 2 * GIB
    torch.testing.assert_close(result, convolution.cpu()(images[:1].cpu()), atol=0.01, rtol=0.01)


def test_raw_pointers():
    live = torch.cuda.memory_allocated()
    pointer = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == live + 1024
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)
    assert torch.empty(0, device="cuda").data_ptr() == 0


def test_uncached_mode_bypasses_the_pool():
    cached = mebibytes(4)
    live = torch.cuda.memory_allocated()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        uncached = mebibytes(4, 1)
        del cached
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert torch.cuda.memory_allocated() == live - 4 * MIB
    assert uncached.all()


def exports(tensor):
    get_handle = ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle
    return get_handle(ctypes.create_string_buffer(64), ctypes.c_uint64(tensor.data_ptr())) == 0


def test_plain_memory_suits_legacy_ipc():
    with torch_pool.plain_memory(), ThreadPoolExecutor(1) as other:
        plain = mebibytes(64)
        on_another_thread = other.submit(mebibytes, 64).result()
    assert [exports(t) for t in (plain, on_another_thread, mebibytes(64))] == [True, False, False]


@contextlib.contextmanager
def expandable_segments_off():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def reads_as_expandable():
    return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


def test_switching_expandable_segments_off_gives_exportable_memory():
    assert reads_as_expandable()
    mebibytes(256)  # This leaves idle pages, which must not serve the next two.
    with expandable_segments_off():
        assert not reads_as_expandable()
        plain = [mebibytes(128), mebibytes(0.25)]
    assert [exports(tensor) for tensor in (*plain, mebibytes(64))] == [True, True, False]


def test_a_region_stays_pausable_while_expandable_segments_is_off():
    with expandable_segments_off(), torch_pool.region("switched off"):
        tensor = mebibytes(64, 5)
    assert torch_pool.pause("switched off") >= 64 * MIB
    torch_pool.resume("switched off", free_host_memory=True)
    assert tensor.eq(5).all()


def test_expandable_segments_in_the_variable_is_ignored():
    code = """
    import torch, torch_pool
    torch_pool.enable()
    tensor = torch.ones(1 << 24, device="cuda")
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    print(settings["expandable_segments"], torch_pool.stats().pages_created > 0)
    """
    result = python(code, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"})
    assert result.stdout == "True True\n"


def test_new_threads_allocate_and_free():
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            kept = [mebibytes(1 + 7 * size % 40, value) for size in range(60)][::3]
            return kept, all(tensor.eq(value).all().item() for tensor in kept)

    with ThreadPoolExecutor(4) as threads:
        assert all(intact for _, intact in threads.map(work, range(8)))
