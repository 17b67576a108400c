"""Where the program is: its own line, and the module or optimizer that is running."""

from __future__ import annotations

import os
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from torch_pool._explaining.roots import is_users

# A table with fewer rows than this, in times its width, holds positions and not words.
_WORDS_PER_WIDTH = 2


class Site(NamedTuple):
    line: str = ""  # Such as "train.py:12 in step".
    module: str = ""  # Its path, which starts with the class of its model.
    optimizer: str = ""


class Sites:
    """Numbers the places of a program. It keeps none of the program's objects alive."""

    def __init__(self) -> None:
        self.numbers = {Site(): 0}
        self.parameter_shapes: set[tuple[int, ...]] = set()  # Each in ascending order.
        self.vocabularies: set[int] = set()
        self._folder = os.path.join(os.getcwd(), "")
        self._names: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
        self._roles: dict[CodeType, str] = {
            torch.nn.Module._wrapped_call_impl.__code__: "module",
            torch.optim.Optimizer.profile_hook_step(lambda: None).__code__: "optimizer",
            torch.autograd.graph._engine_run_backward.__code__: "backward",
        }

    def locate(self) -> int:
        """A module that is part of no model counts for the one that called it."""
        line = module = optimizer = ""
        unnamed: list[torch.nn.Module] = []
        is_settled = False  # Whether the frames further out can only tell the line.
        frame: FrameType | None = sys._getframe().f_back
        while frame is not None and not (line and is_settled):
            if (role := self._roles.get(frame.f_code)) is None:
                role = self._roles[frame.f_code] = "user" if is_users(frame) else ""
            if role == "user":
                line = line or _line_of(frame, self._folder)
            elif role and not is_settled:
                if role == "module":
                    unnamed.append(frame.f_locals["self"])
                    module = self._name_of(unnamed[-1])
                elif role == "optimizer" and not unnamed:
                    optimizer = type(frame.f_locals["self"]).__name__
                is_settled = bool(module) or role != "module"
            frame = frame.f_back
        if unnamed and not module:
            self._add_model(unnamed[-1])
            module = next(filter(None, map(self._name_of, unnamed)))
        return self.numbers.setdefault(Site(line, module, optimizer), len(self.numbers))

    def _name_of(self, module: torch.nn.Module) -> str:
        reference, name = self._names.get(id(module), (None, ""))
        return name if reference is not None and reference() is module else ""

    def _add_model(self, root: torch.nn.Module) -> None:
        for name, module in root.named_modules(prefix=type(root).__name__):
            self._names[id(module)] = weakref.ref(module), name
            self._note_sizes(module)

    def _note_sizes(self, module: torch.nn.Module) -> None:
        for weight in module._parameters.values():
            if weight is not None and not torch.nn.parameter.is_lazy(weight):
                self.parameter_shapes.add(tuple(sorted(weight.shape)))
        if (
            isinstance(module, torch.nn.Embedding)
            and module.num_embeddings > _WORDS_PER_WIDTH * module.embedding_dim
        ):
            self.vocabularies.add(module.num_embeddings)


def _line_of(frame: FrameType, folder: str) -> str:
    code = frame.f_code
    return f"{code.co_filename.removeprefix(folder)}:{frame.f_lineno} in {code.co_name}"
