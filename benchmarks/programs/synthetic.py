"""Patterns of allocation that are hard for a pool that moves pages. They need a GPU of 80 GB."""

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue

import torch
from torch import nn

import torch_pool
from benchmarks.harness.device import keep_busy
from benchmarks.programs.program import Program, Setup, Step, adamw, then_empty_cache, training
from torch_pool._core.sizes import GIB, MIB

_KIB = 1024


def _written(setup: Setup, count: int, size: int) -> list[torch.Tensor]:
    return [setup.block(size).zero_() for _ in range(count)]


def recurrent(setup: Setup) -> Step:
    """Many small activations, then the optimizer's temporaries for one large table."""
    table, cell = nn.Embedding(250_000, 512), nn.LSTMCell(512, 512)
    tokens = setup.integers(250_000, 200, 128)

    def loss() -> torch.Tensor:
        first, *rest = table(tokens).unbind()
        state: tuple[torch.Tensor, torch.Tensor] = cell(first)
        for inputs in rest:
            state = cell(inputs, state)
        return state[0].square().mean()

    return training(loss, adamw([*table.parameters(), *cell.parameters()]))


def small_batch(setup: Setup) -> Step:
    """A large encoder on 256 tokens."""
    layers = (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(24))
    model = nn.Sequential(nn.Embedding(30_000, 1024), *layers)
    return training(lambda: model(setup.integers(30_000, 2, 128)).mean(), adamw(model.parameters()))


def small_then_large(setup: Setup) -> Step:
    """The same GiB serves as 1,024 blocks, then as one."""

    def step() -> None:
        _written(setup, 1024, MIB)
        _written(setup, 1, GIB)

    return step


def every_other(setup: Setup) -> Step:
    """A block as large as two freed ones that are not neighbours."""

    def step() -> None:
        _kept = _written(setup, 4, 5 * GIB)[1::2]
        _written(setup, 1, 10 * GIB)

    return step


def sawtooth(setup: Setup) -> Step:
    """Small blocks that last into the next step lie between large ones that do not."""
    lasting: list[torch.Tensor] = []

    def step() -> None:
        large, small = [], []
        for _ in range(40):
            large += _written(setup, 1, 500 * MIB)
            small.append(setup.block(32 * MIB))
        lasting[:] = small
        large.clear()
        _written(setup, 1, 20 * GIB)

    return step


def growing_cache(setup: Setup) -> Step:
    """The keys and values of 32 layers, each copied to a longer tensor for every token."""
    token = setup.floats(64, 8, 1, 128, dtype=torch.half)
    cache = [token.repeat(1, 1, 350, 1) for _ in range(64)]

    def step() -> None:
        for layer in range(len(cache)):
            cache[layer] = torch.cat([cache[layer], token], dim=2)

    return step


def never_repeating(setup: Setup) -> Step:
    """Activations whose sizes all follow a length that is new in each step."""
    lengths = iter(setup.shapes.sample(range(4096, 16_384), 1000))

    def step() -> None:
        length = next(lengths)
        saved = []
        for _ in range(24):
            saved += _written(setup, 2, length * 2 * _KIB)
            _written(setup, 1, length * 16 * _KIB)
            saved += _written(setup, 1, length * 8 * _KIB)

    return step


def emptied_every_step(setup: Setup) -> Step:
    def step() -> None:
        _blocks = [setup.block(4 * GIB) for _ in range(3)]

    return then_empty_cache(step)


def nearly_full(setup: Setup) -> Step:
    """Inference beside a cache that leaves only 800 MiB of the device."""
    blocks = (
        nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(4)
    )
    model, inputs = nn.Sequential(*blocks).half(), setup.floats(8192, 1024, dtype=torch.half)

    @torch.no_grad()
    def step() -> object:
        return model(inputs).sum().item()

    then_empty_cache(step)()  # cuBLAS starts while there is room.
    # A buffer of the model, so that it lives as long as the step does.
    model.register_buffer("cache", setup.block(torch.cuda.mem_get_info()[0] - 800 * MIB))
    return step


def small_after_huge(setup: Setup) -> Step:
    """4,096 small blocks, when the cache holds only what one block of 60 GiB left."""
    setup.block(60 * GIB)
    return lambda: [setup.block(MIB) for _ in range(4096)]


def miss_among_fragments(setup: Setup) -> Step:
    """A miss on one stream, while another has 100,000 free blocks that cannot merge."""
    kept = [setup.block(512) for _ in range(200_000)][1::2]
    side = torch.cuda.Stream()

    def step() -> None:
        with torch.cuda.stream(side):
            kept.append(setup.block(20 * MIB))

    return step


def many_pending(setup: Setup) -> Step:
    """16,000 frees that all wait for a busy stream."""
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        keep_busy(2.5)

    def step() -> None:
        for _ in range(16_000):
            setup.block(512 * _KIB).record_stream(busy)

    return step


def _receive_weights(sender: Connection, unused_end: Connection) -> None:
    unused_end.close()  # Otherwise the sender's exit would not end the pipe.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            weights = torch.cat(sender.recv())
            sender.send(int(weights[-1]))


def _weight_sync(setup: Setup, tensors: int) -> Step:
    """Hands 510 MiB of new weights to another process, which copies them."""
    here, there = multiprocessing.Pipe()
    # CUDA has not started yet, so the receiver can be forked, and it has the same allocator.
    context = multiprocessing.get_context("fork")
    context.Process(target=_receive_weights, args=(there, here), daemon=True).start()
    there.close()

    def step() -> None:
        weights = _written(setup, tensors, 510 * MIB // tensors)
        torch.cuda.synchronize()
        here.send(weights)
        here.recv()
        del weights
        torch.cuda.ipc_collect()

    return step


def weight_sync_many(setup: Setup) -> Step:
    return _weight_sync(setup, 170)


def weight_sync_one(setup: Setup) -> Step:
    return _weight_sync(setup, 1)


def _consume_batches(
    batches: "Queue[torch.Tensor]", sender: Connection, unused: Connection
) -> None:
    unused.close()  # Otherwise the sender's exit would not end the pipe.
    with contextlib.suppress(EOFError, ConnectionError):
        while sender.recv():
            sender.send(int(batches.get()[-1]))


def queued_batches(setup: Setup) -> Step:
    """Puts fresh batches of 150 to 300 MiB in a queue, two ahead of the process that reads them."""
    context = multiprocessing.get_context("fork")
    batches: Queue[torch.Tensor] = context.Queue()
    here, there = multiprocessing.Pipe()
    context.Process(target=_consume_batches, args=(batches, there, here), daemon=True).start()
    there.close()
    batches.cancel_join_thread()

    def put() -> None:
        batches.put(setup.block(setup.shapes.randint(150, 300) * MIB).zero_())
        here.send(True)

    def step() -> None:
        put()
        here.recv()

    put()
    put()
    return step


def lend_a_cache(setup: Setup) -> Step:
    """A cache of 14 GiB makes way for training, and comes back without its contents.

    torch_pool pauses and resumes it. The others drop it and make it again.
    """
    cache: list[torch.Tensor] = []

    def make() -> None:
        cache.extend(setup.block(512 * MIB) for _ in range(28))

    def pausing() -> None:
        torch_pool.pause("cache", keep=False)
        _written(setup, 112, 128 * MIB)
        torch.cuda.empty_cache()
        torch_pool.resume("cache")

    def remaking() -> None:
        cache.clear()
        torch.cuda.empty_cache()
        _written(setup, 112, 128 * MIB)
        torch.cuda.empty_cache()
        make()

    def step() -> None:
        (pausing if torch_pool.is_enabled() else remaking)()

    with torch_pool.region("cache") if torch_pool.is_enabled() else contextlib.nullcontext():
        make()
    return step


FIXED_LOOPS = [
    Program(recurrent, timed_steps=15),
    Program(small_batch, timed_steps=15),
    Program(small_then_large, timed_steps=20),
    Program(every_other, timed_steps=20, runs_alone=True),
    Program(sawtooth, timed_steps=10, runs_alone=True),
]
PATTERNS = [
    *FIXED_LOOPS,
    Program(growing_cache, settling_steps=20, timed_steps=100),
    Program(never_repeating, settling_steps=20, timed_steps=100),
    Program(emptied_every_step, settling_steps=3, timed_steps=10),
    Program(nearly_full, timed_steps=200, runs_alone=True),
    Program(small_after_huge, settling_steps=0, timed_steps=1, runs_alone=True),
    Program(miss_among_fragments, settling_steps=0, timed_steps=100),
    Program(many_pending, settling_steps=0, timed_steps=1, runs_alone=True),
    Program(weight_sync_many, settling_steps=2, timed_steps=10),
    Program(weight_sync_one, settling_steps=2, timed_steps=20),
    Program(queued_batches, settling_steps=2, timed_steps=100),
    Program(lend_a_cache, settling_steps=3, timed_steps=5),
]
