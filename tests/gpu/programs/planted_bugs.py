"""Plants each bug of the kind that the argument names ten times, or runs correct programs."""

import contextlib
import functools
import sys
import threading
import traceback

import cupy
import numpy
import torch
import triton
import triton.language as tl
from gpu_support import keep_busy
from planted_overruns import OVERRUNS, check_ten_times, expected, here, next_line

import torch_pool

torch_pool.enable(debug=True)
MAIN, SIDE = torch.cuda.current_stream(), torch.cuda.Stream()
LARGE = 1 << 20
copy_in_cuda = cupy.RawKernel(
    """
    extern "C" __global__ void copy(float* to, const float* from, int count) {
      for (int at = threadIdx.x; at < count; at += blockDim.x) to[at] = from[at];
    }
    """,
    "copy",
)


@triton.jit
def add_one(source, target, first, count):
    at = first + tl.arange(0, 1024)
    tl.store(target + at, tl.load(source + at, at < count) + 1, at < count)


@torch.library.custom_op("planted::add_one", mutates_args=())
def add_one_too_many(tensor: torch.Tensor) -> torch.Tensor:
    add_one[(1,)](tensor, result := torch.empty_like(tensor), 0, len(tensor) + 1)
    return result


def ones(size=1000):
    return torch.ones(size, device="cuda")


def copy(to, source, count):
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        copy_in_cuda((1,), (256,), (numpy.uint64(to), numpy.uint64(source), numpy.int32(count)))


# Overruns


def triton_past_the_end(where):
    tensor, allocated = torch.ones(1000, device=where), here()
    yield expected(4000, 4000, allocated, f"launched at {next_line()}")
    add_one[(1,)](tensor, tensor, 0, 1001)
    ones().sum().item()


def triton_before_the_start(where):
    tensor, allocated = torch.ones(1000, device=where, dtype=torch.float16), here()
    with torch.cuda.stream(SIDE):
        SIDE.wait_stream(MAIN)
        yield ["before the start", f"allocated at {allocated}", f"launched at {next_line()}"]
        add_one[(1,)](tensor, tensor, -1, 1000)
    MAIN.wait_stream(SIDE)


def triton_in_an_operator(where):
    yield ["of 400 bytes, at byte offset 400.", "in add_one_too_many"]
    add_one_too_many(ones(100))


def cuda_kernel(where):
    source, (target, allocated) = ones(), (torch.empty(999, device=where), here())
    yield expected(3996, 3996, allocated, f"taken at {next_line()}")
    copy(target.data_ptr(), source.data_ptr(), 1000)


def in_a_graph(where):
    source, graph = ones(), torch.cuda.CUDAGraph()
    add_one[(1,)](source, source, 0, 1000)
    with torch.cuda.graph(graph):
        target, allocated = torch.empty(999, device=where), here()
        yield expected(3996, 3996, allocated, f"launched at {next_line()}")
        add_one[(1,)](source, target, 0, 1000)
    graph.replay()
    torch.cuda.synchronize()


def overruns():
    kernels = [triton_past_the_end, triton_before_the_start, triton_in_an_operator, cuda_kernel]
    for plant in (*OVERRUNS, *kernels, in_a_graph):
        on_the_gpu = functools.partial(plant, "cuda")
        yield plant, functools.partial(check_ten_times, on_the_gpu, torch.cuda.synchronize)


# Memory that holds no value. Each returns a result that should have been a number.


def never_written(dtype=torch.float32):
    torch.zeros(1000, device="cuda", dtype=dtype)
    return torch.empty(1000, device="cuda", dtype=dtype).sum()


def never_written_in_bfloat16():
    return never_written(torch.bfloat16)


def last_element_left_out():
    add_one[(1,)](ones(), result := torch.empty(1000, device="cuda"), 0, 999)
    return result.sum()


def freed_and_reused(size=1000):
    address = ones(size).data_ptr()
    _other, result = ones(size), ones()
    copy(result.data_ptr(), address, 1000)
    return result.sum()


def large_one_freed_and_reused():
    return freed_and_reused(16 * LARGE)


def replayed(step):
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        result = step()
    graph.replay()
    return result.clone()


def never_written_in_a_graph():
    return replayed(never_written)


def freed_in_a_graph():
    def step():
        result = ones()
        copy(result.data_ptr(), ones().data_ptr(), 1000)
        return result.sum()

    return replayed(step)


def input_of_a_graph_freed():
    source, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.sum()
    del source
    _other = ones()
    graph.replay()
    return result.clone()


def is_always_nan(plant):
    assert all(plant().isnan().item() for _ in range(10))


def integers():
    assert never_written(torch.int32).item() == -1000


def poison():
    yield integers, integers
    unwritten = [never_written, never_written_in_bfloat16, last_element_left_out]
    freed = [freed_and_reused, large_one_freed_and_reused]
    for plant in (
        *unwritten,
        *freed,
        never_written_in_a_graph,
        freed_in_a_graph,
        input_of_a_graph_freed,
    ):
        yield plant, functools.partial(is_always_nan, plant)


# Races


def on(stream):
    return "the default stream" if stream == MAIN else f"stream {stream.cuda_stream:#x}"


def no_record_stream():
    tensor = ones()
    SIDE.wait_stream(MAIN)
    with torch.cuda.stream(SIDE):
        _total, used = tensor.sum(), here()
    del tensor
    yield [f"{on(SIDE)} at {used}", f"{on(MAIN)} at {next_line()}", "record_stream"]
    torch.zeros(1000, device="cuda")


def prefetcher_that_does_not_wait():
    host = torch.ones(LARGE).pin_memory()
    with torch.cuda.stream(SIDE):
        batch = host.to("cuda", non_blocking=True)
    MAIN.wait_stream(SIDE)
    _result, used = batch * 2, here()
    del batch
    with torch.cuda.stream(SIDE):
        yield [f"{on(MAIN)} at {used}", f"{on(SIDE)} at {next_line()}"]
        host.to("cuda", non_blocking=True)


def wait_for_an_earlier_event():
    tensor = ones()
    SIDE.wait_stream(MAIN)
    event = SIDE.record_event()
    with torch.cuda.stream(SIDE):
        _, used = add_one[(1,)](tensor, tensor, 0, 1000), here()
    MAIN.wait_event(event)
    del tensor
    yield [f"{on(SIDE)} at {used}", f"{on(MAIN)} at {next_line()}"]
    torch.zeros(10, device="cuda")


def buffer_filled_too_early():
    _total, used = ones(LARGE).sum(), here()
    buffer = torch.empty(LARGE, device="cuda")
    with torch.cuda.stream(SIDE):
        yield [f"{on(MAIN)} at {used}", f"{on(SIDE)} at {next_line()}"]
        buffer.zero_()


def other_stream_recorded():
    tensor = ones()
    tensor.record_stream(torch.cuda.Stream(priority=-1))

    def work():
        with torch.cuda.stream(SIDE):
            SIDE.wait_stream(MAIN)
            tensor.add_(1)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    tensor = None
    yield ["in work (aten::add_)", f"{on(MAIN)} at {next_line()}"]
    torch.zeros(1000, device="cuda")


def races():
    early = [wait_for_an_earlier_event, buffer_filled_too_early, other_stream_recorded]
    for plant in (no_record_stream, prefetcher_that_does_not_wait, *early):
        yield plant, functools.partial(check_ten_times, plant, torch.cuda.synchronize)


# Correct programs


def prefetch(before_copy, after_use=lambda batch: None):
    hosts = [torch.full((LARGE,), float(step)).pin_memory() for step in range(8)]
    total = torch.zeros((), device="cuda")
    for host in hosts:
        with torch.cuda.stream(SIDE):
            batch = torch.empty(LARGE, device="cuda")
            before_copy()
            batch.copy_(host, non_blocking=True)
        MAIN.wait_stream(SIDE)
        keep_busy(0.002)
        batch.data_ptr()
        total += batch.mean()
        after_use(batch)
        del batch
    assert total.item() == 28


def prefetchers():
    def poll(thing):
        while not thing.query():
            pass

    prefetch(lambda: SIDE.wait_stream(MAIN))
    prefetch(lambda: None, lambda batch: batch.record_stream(MAIN))
    for wait in (torch.cuda.synchronize, torch.accelerator.synchronize, MAIN.synchronize):
        prefetch(wait)
    prefetch(lambda: MAIN.record_event().synchronize())
    prefetch(lambda: poll(MAIN.record_event()))
    prefetch(lambda: poll(MAIN))
    prefetch(lambda: poll(MAIN.record_event(torch.Event())))
    prefetch(lambda: None, lambda batch: batch[0].item())


def new_tensor_on_another_stream():
    SIDE.wait_stream(MAIN)
    keep_busy(0.05)
    tensor = torch.empty(LARGE, device="cuda")
    with torch.cuda.stream(SIDE):
        tensor.fill_(1)
    MAIN.wait_stream(SIDE)
    assert tensor.mean().item() == 1


def backward_across_streams():
    first, second = (torch.nn.Linear(1024, 1024).cuda() for _ in range(2))
    for _ in range(3):
        hidden = first(torch.randn(512, 1024, device="cuda"))
        SIDE.wait_stream(MAIN)
        with torch.cuda.stream(SIDE):
            result = second(hidden)
        hidden.record_stream(SIDE)
        MAIN.wait_stream(SIDE)
        result.record_stream(MAIN)
        result.square().mean().backward()
    assert first.weight.grad.isfinite().all()


def graph_with_a_side_stream():
    def step():
        origin = torch.cuda.current_stream()
        SIDE.wait_stream(origin)
        result = torch.empty(1000, device="cuda")
        with torch.cuda.stream(SIDE):
            add_one[(1,)](source := ones(), result, 0, 1000)
        origin.wait_stream(SIDE)
        source.data_ptr()
        return result.sum()

    torch.cuda.synchronize()
    assert replayed(step).item() == 2000


def reading_a_little_too_far():
    copy((result := ones(1100)).data_ptr(), (source := ones()).data_ptr(), 1100)
    assert result[:1000].equal(source)
    assert result.isfinite().all()


def pausing():
    with torch_pool.region("weights"):
        kept, freed = ones(LARGE), ones(LARGE)
    freed.data_ptr()
    torch_pool.pause("weights", keep=False)
    del freed
    torch.cuda.synchronize()
    torch_pool.resume("weights")
    assert kept.fill_(2).mean().item() == 2


def running_out_of_memory():
    torch_pool.enable(budget=torch.cuda.memory_reserved() + (1 << 30))
    for _ in range(3):
        ones(200 * LARGE).data_ptr()
    with contextlib.suppress(torch.OutOfMemoryError):
        ones(1000 * LARGE)
    torch_pool.enable(offload="2GiB")
    assert ones(400 * LARGE).min().item() == 1
    torch_pool.enable(budget="off", offload="off")


def profiling_and_explaining():
    with torch.profiler.profile(profile_memory=True):
        ones().sum().item()
    with torch_pool.explain_peak() as peak:
        ones(64 * LARGE).exp().sum().item()
    assert f"in profiling_and_explaining, float [{64 * LARGE}]" in str(peak)


def correct():
    streams = [prefetchers, new_tensor_on_another_stream, backward_across_streams]
    others = [reading_a_little_too_far, pausing, running_out_of_memory, profiling_and_explaining]
    for program in (*streams, graph_with_a_side_stream, *others):
        yield program, program


for case, run in globals()[sys.argv[1]]():
    try:
        run()
        torch.cuda.synchronize()
    except Exception:
        print(case.__name__, traceback.format_exc())
