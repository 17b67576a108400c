"""A seeded program that is correct on any allocator: `random_program.py SEED`.

Every tensor holds one value throughout. Each line of output is a check: what was checked, the value
that it should hold, and the least and the greatest value that the GPU found.
"""

import contextlib
import random
import sys
from dataclasses import dataclass

import torch
from long_kernel import LongKernel
from other_library import capture_on_another_thread, temporary_stream

MIB = 1 << 20
STEPS, MOST_CHECKS, MOST_LIVE = 1200, 8192, 40
INTEGERS = {"dtype": torch.int32, "device": "cuda"}


@dataclass
class Live:
    origin: str
    tensor: torch.Tensor
    value: int
    stream: torch.cuda.Stream  # Work that is queued here sees the value.


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
        self.pools = [torch.cuda.MemPool() for _ in range(2)]
        self.kernel = LongKernel()
        self.live, self.graphs, self.expected = [], [], []
        self.found = torch.zeros(MOST_CHECKS, 2, **INTEGERS)
        self.foreign_target = torch.zeros(1024, **INTEGERS)
        # Load every kernel now, since loading one may wait for the device.
        torch.cuda._sleep(1)
        for words in (2, 1000, 16 * MIB):
            self.check("first", torch.full((words,), 1, **INTEGERS).add_(1), 2)
        torch.cuda.synchronize()

    def check(self, origin, tensor, value):
        """Queued on the current stream, so that the host runs ahead."""
        for column, extreme in enumerate(tensor.aminmax()):
            self.found[len(self.expected), column].copy_(extreme)
        self.expected.append((origin, value))

    def draw(self, largest=24):
        """A number of words up to 2 ** largest, a value and a stream."""
        words = int(2 ** self.random.uniform(self.random.choice([1, 18]), largest))
        return words, self.random.randrange(1 << 20), self.random.choice(self.streams)

    def keep(self, *fields):
        self.live.append(Live(*fields))
        if len(self.live) > MOST_LIVE:
            self.drop()

    def make(self, origin="tensor", scope=None):
        words, value, stream = self.draw()
        with torch.cuda.stream(stream), scope or contextlib.nullcontext():
            tensor = torch.full((words,), value, **INTEGERS)
        self.keep(origin, tensor, value, stream)

    def make_in_pool(self):
        self.make("pool", torch.cuda.use_mem_pool(self.random.choice(self.pools)))

    def upload(self):
        """The pinned tensor is dropped while its copy is still queued."""
        words, value, stream = self.draw(22)
        host = torch.empty(words, dtype=torch.int32, pin_memory=True).fill_(value)
        with torch.cuda.stream(stream):
            tensor = host.to("cuda", non_blocking=True)
        self.keep("pinned", tensor, value, stream)

    def update(self):
        if self.live:
            entry = self.random.choice(self.live)
            with torch.cuda.stream(entry.stream):
                entry.tensor.add_(1)
            entry.value += 1

    def delay(self):
        with torch.cuda.stream(self.random.choice(self.streams)):
            torch.cuda._sleep(self.random.randrange(4_000_000))

    def drop(self):
        if not self.live:
            return
        entry = self.live.pop(self.random.randrange(len(self.live)))
        reader = self.random.choice(self.streams)
        reader.wait_stream(entry.stream)
        with torch.cuda.stream(reader):
            self.check(entry.origin, entry.tensor, entry.value)
        # Either tell the allocator, or do as a prefetcher does and wait afterwards.
        if self.random.random() < 0.5:
            entry.tensor.record_stream(reader)
        else:
            entry.stream.wait_stream(reader)

    def steps_that_never_wait(self, count):
        steps = [self.make, self.make_in_pool, self.upload, self.update, self.delay, self.drop]
        for step in self.random.choices(steps, [5, 1, 1, 2, 1, 5], k=count):
            step()

    def outlive_a_stream(self):
        words, value, stream = self.draw(22)
        with temporary_stream() as external, torch.cuda.stream(external):
            tensor = torch.full((words,), value, **INTEGERS)
        tensor.record_stream(stream)
        self.keep("external", tensor, value, stream)

    def capture(self):
        source, graph = torch.zeros(self.draw(22)[0], **INTEGERS), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = source + 1 + 1
        self.graphs = [*self.graphs[-2:], (graph, source, output)]

    def replay(self):
        if self.graphs:
            (graph, source, output), value = self.random.choice(self.graphs), self.draw()[1]
            source.fill_(value)
            graph.replay()
            self.check("graph", output, value + 2)

    def beside_a_foreign_capture(self):
        byte = self.random.randrange(128)
        with capture_on_another_thread(self.foreign_target, byte):
            self.steps_that_never_wait(20)
        self.check("foreign", self.foreign_target, byte * 0x01010101)
        torch.cuda.current_stream().synchronize()  # Before the next graph writes to the target.

    def beside_a_long_kernel(self):
        with self.kernel.spinning(patience=10):
            self.steps_that_never_wait(20)

    def run(self):
        weights = {
            lambda: self.steps_that_never_wait(1): 180,
            self.outlive_a_stream: 6,
            self.replay: 8,
            self.capture: 2,
            self.beside_a_foreign_capture: 2,
            self.beside_a_long_kernel: 2,
            torch.cuda.empty_cache: 1,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            step()
        while self.live:
            self.drop()
        torch.cuda.synchronize()
        for expected, found in zip(self.expected, self.found.tolist(), strict=False):
            print(*expected, *found)


Program(int(sys.argv[1])).run()
print(torch.cuda.get_allocator_backend())
