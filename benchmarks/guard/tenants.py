"""What the processes of the `sharing` benchmark do, on a GPU or on the simulated device."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch_pool.enable(cooperate=cooperates)
        # The context and its kernels take their memory before the room is measured out.
        blocks = [self.block(MIB)]
        self.work(blocks, 1)
        self.value_of(blocks[0])
        self.read(blocks)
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

    def read(self, blocks: list[Any]) -> set[int]:
        """The highest value in each."""
        return set(torch.stack([block.max() for block in blocks]).tolist())

    def train(self, steps: int) -> list[float]:
        """The losses of a small language model, whose batches come from two workers."""
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)
        data = TensorDataset(torch.randint(8000, (steps * 16, 512)))
        with torch.device("cuda"):
            layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, batch_first=True), 6)
            model = nn.Sequential(nn.Embedding(8000, 768), layers, nn.Linear(768, 8000))
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for (batch,) in DataLoader(data, 16, num_workers=2):
            tokens = batch.cuda()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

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

    def read(self, blocks: list[Any]) -> set[int]:
        self.block(MIB)  # Memory by hand passes no gate, so only a request brings it back.
        return {self.value_of(block) for block in blocks}

    def train(self, steps: int) -> list[float]:
        weights = [self.block(self.gibibyte)]
        for _ in range(steps // 8):
            self.work([*weights, *(self.block(self.gibibyte) for _ in range(3))], 5)
        return [self.value_of(weights[0])]

    def new_step(self) -> Callable[[], object]:
        return lambda: self.work([self.block(MIB) for _ in range(16)], 1)


class Tenant:
    def __init__(self, kind: type[Gpu], room: float, cooperates: bool) -> None:
        self._gpu = kind(room, cooperates)
        self._model: list[Any] = []
        self._turn = torch_pool.turn(self._gpu.device)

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

    def load_model(self) -> None:
        self._model = self._blocks(MODEL_GIB)
        self._gpu.work(self._model, 7)

    def answer(self) -> float:
        """The seconds for a request that reads all weights."""
        start = time.perf_counter()
        if self._gpu.read(self._model) != {7}:
            raise RuntimeError("a block lost its contents")
        return time.perf_counter() - start

    def train(self, steps: int) -> tuple[list[float], float, float]:
        """The losses, the seconds and the peak in GiB. As a script that ends, it keeps nothing."""
        start = time.perf_counter()
        with torch_pool.track(device=self._gpu.device) as scope:
            losses = self._gpu.train(steps)
        torch_pool.guard(self._gpu.device).empty_cache()
        return losses, time.perf_counter() - start, scope.peak_bytes / self._gpu.gibibyte

    def hold_turn(self) -> None:
        self._turn.__enter__()
        self._model = self._blocks(PEAK_GIB)

    def get_in_line(self) -> None:
        size = PEAK_GIB * self._gpu.gibibyte
        threading.Thread(target=self._gpu.block, args=[size], daemon=True).start()

    def processor_seconds(self) -> float:
        return time.process_time()

    def pid(self) -> int:
        return os.getpid()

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
