"""What a program of the `wide` and `patterns` benchmarks is, and what it is built from."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

Step = Callable[[], object]


@dataclass(frozen=True)
class Setup:
    """Where a program runs and at what size. Shapes are seeded, so every run sees the same."""

    device: torch.device
    is_tiny: bool = False
    shapes: random.Random = field(default_factory=lambda: random.Random(0))

    def size(self, full: int, tiny: int = 2) -> int:
        return tiny if self.is_tiny else full

    def length(self, median: int) -> int:
        """Like the lengths of texts: most are near the median, and a few are three times it."""
        median = self.size(median, 16)
        return min(3 * median, max(8, int(self.shapes.lognormvariate(math.log(median), 0.5))))

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def integers(self, below: int, *shape: int) -> torch.Tensor:
        return torch.randint(below, shape, device=self.device)

    def block(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, torch.bfloat16):
            yield


@dataclass(frozen=True)
class Program:
    # Makes the model and returns one step. Only `build` runs with the GPU as the default device,
    # because a default device adds Python's time to every operation.
    build: Callable[[Setup], Step]
    # Modules to import once, before the runs are forked.
    imports: tuple[str, ...] = ()
    settling_steps: int = 10
    # None times it for as many steps as fit in the time that the command line gives.
    timed_steps: int | None = None
    # It fills the device or keeps it busy, so the allocators cannot take turns.
    runs_alone: bool = False
    # A run that is silent for this many seconds is ended.
    patience: float = 60
    is_held_out: bool = False

    @property
    def name(self) -> str:
        return self.build.__name__

    def start(self, setup: Setup) -> Step:
        torch.manual_seed(0)
        # cuDNN's attention compiles for every new length, which takes far longer than allocating.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.matmul.allow_tf32 = True
        with setup.device:
            return self.build(setup)


# The learning rate is zero. An optimizer does the same work, and shapes that depend on the
# weights, such as a detector's proposals, stay the same from run to run.
def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in parameters if each.requires_grad], lr=0)


def sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0, momentum=0.9)


def training(loss: Callable[[], torch.Tensor], *optimizers: torch.optim.Optimizer) -> Step:
    def step() -> None:
        loss().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def then_empty_cache(step: Step) -> Step:
    def emptying() -> None:
        step()
        torch.cuda.empty_cache()

    return emptying
