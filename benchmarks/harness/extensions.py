"""The C++ halves of the benchmarks, compiled on first use."""

import fcntl
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from torch_pool._loader import cache, compiler

_BENCHMARKS = Path(__file__).resolve().parent.parent
# Drives whichever allocator PyTorch has.
C10_REPLAY = _BENCHMARKS / "harness/c10_replay.cpp"
# Has a pool of its own, and so links every layer that is free of PyTorch and Python.
BY_HAND = _BENCHMARKS / "memory/by_hand.cpp"


def _folder(source: Path) -> Path:
    return _BENCHMARKS.parent / "build" / f"{source.stem}-{cache.binary_prefix()}"


def build(source: Path) -> None:
    folder, csrc = _folder(source), cache.source_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # A killed build leaves PyTorch's lock file behind, and PyTorch would wait on it for ever.
        (folder / "lock").unlink(missing_ok=True)
        if source == BY_HAND:
            layers = compiler.join_layers(csrc, folder)
            files = [layer for layer in layers if layer.stem not in ("torch", "python")]
        else:
            files = [csrc / "trace/trace.cpp"]
        compiler.compile_extension(source.stem, [source, *files], csrc, folder)


@functools.cache
def load(source: Path) -> Any:
    """The compiled module. `build` must have run, in any process."""
    torch.cuda.init()
    sys.path.append(str(_folder(source)))
    return importlib.import_module(source.stem)
