"""Mixes every feature, and checks every tensor: `stress.py SECONDS [SEED]`."""

import contextlib
import gc
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_pool

MIB = 1 << 20
SECONDS, SEED = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0

torch_pool.enable(budget="768MiB", spill="512MiB")
warnings.filterwarnings("ignore", "torch_pool ran out")


class Job:
    def __init__(self, number):
        self.random = random.Random(SEED * 100 + number)
        self.tag = f"job {number}"
        self.streams = [torch.cuda.Stream() for _ in range(2)]
        self.wrong = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in self.streams]
        self.tensors = []
        self.checks = 0

    def check(self, tensor, value, stream):
        with torch.cuda.stream(self.streams[stream]):
            low, high = tensor.aminmax()
            self.wrong[stream] += (low != value) | (high != value)
        self.checks += 1

    def make(self):
        count = self.random.randint(1, self.random.choice([1000, MIB // 4, 4 * MIB, 16 * MIB]))
        value, stream, way = (self.random.randrange(bound) for bound in (1 << 30, 2, 8))
        with torch.cuda.stream(self.streams[stream]):
            if way == 0:
                with torch_pool.region(self.tag):
                    tensor = torch.full((count,), value, dtype=torch.int32, device="cuda")
            elif way == 1:
                tensor = torch_pool.DevicePtr.alloc(4 * count).as_tensor("int32").fill_(value)
            elif way == 2:
                host = torch.empty(min(count, MIB), dtype=torch.int32, pin_memory=True)
                tensor = host.fill_(value).cuda(non_blocking=True)
            else:
                tensor = torch.full((count,), value, dtype=torch.int32, device="cuda")
        self.tensors.append((tensor, value, stream))

    def drop(self):
        tensor, value, stream = self.tensors.pop(self.random.randrange(len(self.tensors)))
        if self.random.random() < 0.3:
            self.streams[1 - stream].wait_stream(self.streams[stream])
            tensor.record_stream(self.streams[1 - stream])
            stream = 1 - stream
        self.check(tensor, value, stream)

    def run(self, steps):
        for _ in range(steps):
            roll = self.random.random()
            with contextlib.suppress(torch.OutOfMemoryError):
                if roll < 0.03:
                    with torch.cuda.stream(self.random.choice(self.streams)):
                        torch.cuda._sleep(2_000_000)
                elif roll < 0.55 and len(self.tensors) < 32:
                    self.make()
                elif self.tensors:
                    self.drop()


def capture():
    """A graph, its input and its output."""
    source, graph = torch.zeros(2 * MIB, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1 + 1
    return graph, source, output


def between_rounds(jobs, captured, chance):
    """What no other thread may run beside."""
    roll, guard = chance.randrange(6), torch_pool.guard()
    guard.budget = "4GiB"
    if roll == 0:
        tag = chance.choice([None, chance.choice(jobs).tag])
        torch_pool.pause(tag)
        torch_pool.resume(tag)
    elif roll == 1:
        torch_pool.unspill()
    elif roll == 2:
        captured[:] = capture()
    elif roll == 3:
        torch.cuda.empty_cache()
    graph, source, output = captured
    source.fill_(roll)
    graph.replay()
    assert output.eq(roll + 2).all()
    guard.budget = chance.choice([512, 768, 1024]) * MIB


def main():
    jobs, chance, captured = [Job(number) for number in range(3)], random.Random(SEED), [*capture()]
    for job in jobs:
        with torch_pool.region(job.tag):
            pass
    torch.cuda.synchronize()
    cache, end = [], time.monotonic() + SECONDS
    guard = torch_pool.guard()
    with (
        ThreadPoolExecutor(3) as threads,
        guard.add_hook(cache.clear),
        torch_pool.reserve("128MiB"),
    ):
        while True:
            list(threads.map(lambda job: job.run(150), jobs))
            between_rounds(jobs, captured, chance)
            with contextlib.suppress(torch.OutOfMemoryError):
                cache[:] = [torch.empty(8 * MIB, device="cuda")]
            if time.monotonic() > end:
                break
    torch.cuda.synchronize()
    return sum(each.item() for job in jobs for each in job.wrong), sum(job.checks for job in jobs)


wrong, checks = main()
gc.collect()  # A caught error leaves cycles that hold its frames, and so their tensors.
jobs_left = sum(type(each) is Job for each in gc.get_objects())
torch.cuda.empty_cache()
stats = torch_pool.stats()
print(f"{wrong} wrong of {checks} checked; {stats.held_bytes} bytes held at the end")
print(f"{stats.live_bytes} live and {stats.pending_bytes} pending; {jobs_left} jobs left")
print(f"{stats.pages_moved} pages moved; {stats.peak_spilled_bytes >> 20} MiB spilled at the peak")
