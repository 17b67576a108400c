"""A seeded program that is correct on any allocator: `random_program.py SEED [SIZES]`.

Every tensor holds one value throughout. Each line of output is a check: what was checked, the value
that it should hold, and the least and the greatest value that the GPU found.

It runs under a cap, and now and then takes all the memory that the stock allocator has left. A run
on that allocator prints those sizes, and a run on another is given them as SIZES. With ENABLE_LATE
set, it enables torch_pool at a random step.

When the stock allocator reuses a block after `record_stream` depends on the GPU's timing, and so
does all of its later layout. With REPEATABLE set, the program never calls it.
"""

import contextlib
import faulthandler
import json
import os
import random
import sys
from dataclasses import dataclass

import torch
from long_kernel import LongKernel
from other_library import capture_on_another_thread, temporary_stream
from surroundings import Loader, Logger, read_with_forked_workers

MIB = 1 << 20
STEPS, MOST_CHECKS, MOST_LIVE = 1200, 8192, 40
CAP, MARGIN = 12 << 30, 64 * MIB
# A run takes seconds. After so many, it counts as hung, and ends with the stacks of its threads.
PATIENCE = 90
REPEATABLE = bool(os.environ.get("REPEATABLE"))
INTEGERS = {"dtype": torch.int32, "device": "cuda"}


@dataclass
class Live:
    origin: str
    tensor: torch.Tensor
    value: int
    stream: torch.cuda.Stream  # Work that is queued here sees the value.


class Program:
    def __init__(self, seed, given_sizes):
        self.random = random.Random(seed)
        self.given_sizes, self.sizes = given_sizes, []
        torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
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
        self.loader = Loader()
        torch.cuda.synchronize()
        self.logger = Logger()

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
        if self.random.random() < 0.5 and not REPEATABLE:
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

    def load_a_batch(self):
        tensor, value, stream = self.loader.take()
        self.keep("loader", tensor, value, stream)

    def load_with_forked_workers(self):
        for batch in read_with_forked_workers():
            self.check("worker", batch.to("cuda", non_blocking=True), int(batch[0]))

    def phase_of_emptied_steps(self):
        """Steps that are alike, except that one kind of tensor outlives the last of them."""
        sizes = [int(2 ** self.random.uniform(18, 25)) for _ in range(3)]
        for _ in range(self.random.randrange(1, 6)):
            layers = None
            torch.cuda.empty_cache()
            layers = [[torch.full((size,), 7, **INTEGERS) for size in sizes] for _ in range(12)]
        kind = self.random.randrange(len(sizes))
        for layer in layers[:: self.random.randrange(1, 4)]:
            self.keep("survivor", layer[kind], 7, torch.cuda.current_stream())
        del layers, layer
        self.fill_up()

    def outlive_a_large_temporary(self):
        torch.empty(self.random.randrange(1 << 30), dtype=torch.uint8, device="cuda")
        self.make()

    def fill_up(self):
        """Takes the stock allocator's largest free block, and all the room beside its segments."""
        torch.cuda.empty_cache()
        if self.given_sizes is None:
            segments = torch.cuda.memory_snapshot()
            ours = [s for s in segments if s["stream"] == 0 and s["segment_pool_id"] == (0, 0)]
            gaps = [b["size"] for s in ours for b in s["blocks"] if b["state"] == "inactive"]
            sizes = [max(gaps, default=0), CAP - MARGIN - torch.cuda.memory_reserved()]
        else:
            sizes = next(self.given_sizes, [])
        self.sizes.append(sizes)
        _taken = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        del _taken
        torch.cuda.empty_cache()

    def run(self):
        weights = {
            lambda: self.steps_that_never_wait(1): 180,
            self.outlive_a_stream: 0 if REPEATABLE else 6,
            self.replay: 8,
            self.capture: 2,
            self.beside_a_foreign_capture: 2,
            self.beside_a_long_kernel: 2,
            torch.cuda.empty_cache: 1,
            self.load_a_batch: 6,
            self.load_with_forked_workers: 0.5,
            self.phase_of_emptied_steps: 1,
            self.outlive_a_large_temporary: 1,
            self.fill_up: 1,
        }
        enable_at = self.random.randrange(STEPS)
        steps = self.random.choices(list(weights), list(weights.values()), k=STEPS)
        for number, step in enumerate(steps):
            if number == enable_at and os.environ.get("ENABLE_LATE"):
                import torch_pool

                torch_pool.enable(slack=0)
            step()
        while self.live:
            self.drop()
        torch.cuda.synchronize()
        for expected, found in zip(self.expected, self.found.tolist(), strict=False):
            print(*expected, *found)


faulthandler.dump_traceback_later(PATIENCE, exit=True)
program = Program(int(sys.argv[1]), iter(json.loads(sys.argv[2])) if sys.argv[2:] else None)
try:
    program.run()
finally:
    program.logger.stop()
print(json.dumps(program.sizes))
print(torch.cuda.get_allocator_backend())
