"""The C++ that drives an allocator, compiled on first use."""

import fcntl
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from torch_pool._loader import cache, compiler

_HERE = Path(__file__).parent
_LAYERS = ("base", "driver", "heap", "pool", "guard", "memory")


def _folder(name: str) -> Path:
    return _HERE.parent / "build" / f"{name}-{Path(cache.binary_name()).stem}"


def build(name: str) -> None:
    folder, sources = _folder(name), cache.source_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        (folder / "lock").unlink(
            missing_ok=True
        )  # PyTorch would wait for ever on a killed build's.
        if name == "by_hand":
            files = [unit for unit in compiler.join_layers(sources, folder) if unit.stem in _LAYERS]
        else:
            files = [sources / "trace" / "trace.cpp"]
        compiler.compile_extension(name, [_HERE / f"{name}.cpp", *files], sources, folder)


@functools.cache
def driver(name: str) -> Any:
    """`build` must have run, in any process."""
    torch.cuda.init()
    sys.path.append(str(_folder(name)))
    return importlib.import_module(name)
