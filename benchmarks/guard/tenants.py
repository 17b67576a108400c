"""What the processes of the `sharing` benchmark do, on a GPU or on the simulated device."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torch_pool
from benchmarks.harness.device import is_out_of_memory
from torch_pool._core.devices import resolve
from torch_pool._core.sizes import GIB, MIB
from torch_pool._loader.extension import native

PEAK_GIB = 7
MODEL_GIB = 20
_BLOCKS_PER_GIB = 4
_PASSES_AT_PEAK = 20


class Gpu:
    gibibyte = GIB
    device: torch_pool.SimulatedDevice | None = None

    def __init__(self, room: float, cooperates: bool) -> None:
        torch_pool.enable(cooperate=cooperates)
        # The context and its kernels take their memory before the room is measured out.
        blocks = [self.block(MIB)]
        self.work(blocks, 1)
        self.value_of(blocks[0])
        blocks.clear()
        torch.cuda.empty_cache()

    def block(self, size: int) -> Any:
        return torch.zeros(size // 4, dtype=torch.int32, device="cuda")

    def work(self, blocks: list[Any], passes: int) -> None:
        """Adds `passes` to every block."""
        for block in blocks * passes:
            block.add_(1)
        torch.cuda.synchronize()

    def value_of(self, block: Any) -> int:
        return int(block[-1].item())

    def new_step(self) -> Callable[[], object]:
        layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
        model = torch.nn.TransformerEncoder(layer, 4)
        optimizer = torch.optim.AdamW(model.parameters())

        def step() -> None:
            model(torch.randn(16, 256, 512, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()

        return step


class Simulated(Gpu):
    """The same at a 32nd of the size, where work is a pause."""

    gibibyte = 32 * MIB

    def __init__(self, room: float, cooperates: bool) -> None:
        self.device = torch_pool.SimulatedDevice(int(room * self.gibibyte), cooperate=cooperates)

    def block(self, size: int) -> Any:
        block = torch_pool.DevicePtr.alloc(size, self.device)
        block.copy_linear_from_host(bytes(1))
        return block

    def work(self, blocks: list[Any], passes: int) -> None:
        for block in blocks:
            block.copy_linear_from_host(bytes([(self.value_of(block) + passes) % 256]))
        time.sleep(passes / 1000)

    def value_of(self, block: Any) -> int:
        value = bytearray(1)
        block.copy_linear_to_host(value)
        return value[0]

    def new_step(self) -> Callable[[], object]:
        return lambda: self.work([self.block(MIB) for _ in range(16)], 1)


class Tenant:
    def __init__(self, kind: type[Gpu], room: float, cooperates: bool) -> None:
        self._gpu = kind(room, cooperates)
        self._model: list[Any] = []
        self._turns = 0

    def _blocks(self, gibibytes: int) -> list[Any]:
        size = self._gpu.gibibyte // _BLOCKS_PER_GIB
        return [self._gpu.block(size) for _ in range(gibibytes * _BLOCKS_PER_GIB)]

    def _check(self, blocks: list[Any], value: int) -> None:
        if any(self._gpu.value_of(block) != value for block in blocks):
            raise RuntimeError("a block lost its contents")

    def peaks(self, count: int) -> float | None:
        """The seconds for so many peaks in a row. None if it runs out of memory."""
        start = time.perf_counter()
        try:
            for _ in range(count):
                blocks = self._blocks(PEAK_GIB)
                self._gpu.work(blocks, _PASSES_AT_PEAK)
                self._check(blocks, _PASSES_AT_PEAK)
                blocks.clear()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            print(error, flush=True)
            return None
        return time.perf_counter() - start

    def use_model(self) -> float:
        """The seconds until the turn begins. The first turn loads the model."""
        start = time.perf_counter()
        with torch_pool.turn(self._gpu.device):
            waited = time.perf_counter() - start
            self._model = self._model or self._blocks(MODEL_GIB)
            self._gpu.work(self._model, 1)
            self._turns += 1
            self._check(self._model, self._turns)
        return waited

    def costs_alone(self, pairs: int) -> dict[str, list[float]]:
        """For hits and for steps, the time with `cooperate` over the time without, by turns."""
        guard, step = torch_pool.guard(self._gpu.device), self._gpu.new_step()
        memory = native().MemoryManager(resolve(self._gpu.device).core)

        def time_of(action: Callable[[], object], times: int, cooperates: bool) -> float:
            guard.configure(cooperate=cooperates)
            action()
            start = time.perf_counter()
            for _ in range(times):
                action()
            return time.perf_counter() - start

        timers = {
            "hit": partial(time_of, lambda: memory.free(memory.allocate(512, 0)), 10_000),
            "step": partial(time_of, step, 5),
        }
        ratios: dict[str, list[float]] = {name: [] for name in timers}
        for pair in range(pairs):
            for name, timer in timers.items():
                times = {on: timer(on) for on in ((True, False) if pair % 2 else (False, True))}
                ratios[name].append(times[True] / times[False])
        return ratios


class Ballast:
    """Takes the rest of a GPU, in a process that does not cooperate."""

    def __init__(self) -> None:
        self._taken: torch.Tensor | None = None
        torch.cuda.mem_get_info()

    def leave(self, gibibytes: float | None) -> None:
        """None leaves it all."""
        self._taken = None
        torch.cuda.empty_cache()
        if gibibytes is not None:
            size = int(torch.cuda.mem_get_info()[0] - gibibytes * GIB) // (2 * MIB) * (2 * MIB)
            self._taken = torch.empty(size, dtype=torch.uint8, device="cuda")
