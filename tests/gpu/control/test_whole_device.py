"""Tests that fill the GPU, so nothing else may run beside them."""

import os
import re
import subprocess
import sys
import threading

import pytest
import torch
from gpu_support import gibibytes
from support import GIB, MIB, ROOT, python

import torch_pool

pytestmark = pytest.mark.whole_card


class Neighbour(subprocess.Popen):
    def take_all_but(self, size):
        print(size, file=self.stdin, flush=True)
        return int(self.stdout.readline())


@pytest.fixture
def neighbour():
    gibibytes(0.01).zero_().add_(1)[0].item()  # Loading kernels needs free memory too.
    torch.cuda.empty_cache()
    command = [sys.executable, ROOT / "tests/gpu/programs/neighbour.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Neighbour(command, env=os.environ | {"TORCH_POOL": "0"}, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.kill()


def test_a_neighbour_cannot_take_reserved_memory(neighbour):
    free = torch.cuda.mem_get_info()[0]
    with torch_pool.reserve("12GiB"):
        gibibytes(11.9).zero_()
        torch.cuda.empty_cache()
        assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved() == 12 * GIB
        assert free - 12.2 * GIB < neighbour.take_all_but(64 * MIB) < free - 11.9 * GIB
        assert gibibytes(11.9).zero_().add_(1)[-1].item() == 1
        with pytest.raises(torch_pool.OutOfMemoryError, match=r"of which [\d.]+ MiB is free"):
            torch_pool.reserve("1GiB")
        with pytest.raises(torch.OutOfMemoryError, match="Other users of the device") as caught:
            gibibytes(14)
        print(caught.value)
    assert torch.cuda.mem_get_info()[0] > 11.8 * GIB


def test_a_graph_replays_after_a_neighbour_filled_the_card_during_a_pause(neighbour):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="cuda") for _ in range(8)))
    source, graph = torch.randn(8, 8192, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(source)
        with torch.cuda.graph(graph):
            output = model(source)
    graph.replay()
    expected = output.cpu()
    output.zero_()
    free = torch.cuda.mem_get_info()[0]
    torch_pool.pause()
    assert neighbour.take_all_but(64 * MIB) > free + 1.9 * GIB
    with pytest.raises(torch_pool.OutOfMemoryError, match="still paused"):
        torch_pool.resume()
    neighbour.kill()
    neighbour.wait()
    torch_pool.resume(free_host_memory=True)
    graph.replay()
    assert torch.equal(output.cpu(), expected)


@pytest.mark.filterwarnings("ignore:torch_pool ran out")
def test_a_job_spills_past_the_card_itself(neighbour):
    torch_pool.enable(spill="4GiB")
    neighbour.take_all_but(2 * GIB)
    tensors = [gibibytes(0.75).zero_().add_(number) for number in range(4)]
    assert [tensor[-1].item() for tensor in tensors] == [0, 1, 2, 3]
    assert GIB <= torch_pool.stats().spilled_bytes < 1.3 * GIB


def test_a_job_waits_until_the_neighbour_exits(neighbour):
    torch_pool.enable(on_oom="wait_and_retry")
    guard = torch_pool.guard()
    neighbour.take_all_but(GIB)
    guard.start_watchdog("2GiB", interval="10ms")
    try:
        assert not guard.wait_if_paused(timeout=0.1)
        assert guard.pressure >= torch_pool.Pressure.HIGH
        threading.Timer(0.5, neighbour.kill).start()
        assert gibibytes(8).zero_().add_(1)[-1].item() == 1
        assert guard.wait_if_paused(timeout=30)
    finally:
        guard.stop_watchdog()


@pytest.mark.parametrize(("headroom", "outcome"), [("auto", "^512.0"), ("off", "CUBLAS|memory")])
def test_cublas_and_nccl_start_after_the_job_filled_the_gpu(headroom, outcome):
    code = f"""
    import concurrent.futures, torch, torch.distributed as dist, torch_pool
    torch_pool.enable(headroom="{headroom}")
    matrix = torch.ones(512, 512, device="cuda")
    filler = []
    for size in (1 << 30, 1 << 25, 1 << 21):
        try:
            while True:
                filler.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            pass
    del filler
    try:
        product = concurrent.futures.ThreadPoolExecutor().submit(torch.mm, matrix, matrix).result()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(product)
        print(product[0, 0].item())
        dist.destroy_process_group()
    except RuntimeError as error:
        print(error)
    """
    output = python(code, env={"NCCL_SOCKET_IFNAME": "lo"}).stdout
    assert re.search(outcome, output, re.MULTILINE), output
