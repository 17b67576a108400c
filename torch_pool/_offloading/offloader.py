"""PyTorch's global hooks for one device. They do nothing until the job does not fit."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.hooks import RemovableHandle

from torch_pool._core.devices import Device
from torch_pool._offloading import shield
from torch_pool._offloading.bus import Bus
from torch_pool._offloading.layers import Layer
from torch_pool._offloading.models import Model
from torch_pool._offloading.report import Report
from torch_pool._offloading.stepping import is_separable, twin_of
from torch_pool._offloading.steps import Steps

# The hooks go once the job has fitted for so many steps.
_STEPS_TO_SLEEP = 32
# The warning waits for a step that was planned, whose cost is that of the later ones.
_STEPS_TO_SETTLE = 5


@dataclass
class _Call:
    """Of a model, from outside any other."""

    model: Model
    module: int  # Its `id`.
    thread: int
    is_streaming: bool = False
    is_saving: bool = False
    is_in_doubt: bool = False  # Whether it may have ended unseen.
    returns: int = 0
    called: set[int] = field(default_factory=set)


class Offloader:
    def __init__(self, device: Device, where: torch.device) -> None:
        self._device, self._bus = device, Bus(device, where)
        self._lock = threading.RLock()
        self._steps = Steps(self._bus, self._lock)
        self._hooks: list[RemovableHandle] = []
        # PyTorch does not let these come or go during a step, so they stay while `offload` is on.
        self._step_hooks: list[RemovableHandle] = []
        self._report = Report()
        self._call: _Call | None = None
        self._has_streamed = False
        self._has_warned = self._has_overflowed = self._has_failed = False
        self._bus.pool.set_shedder(self._shed)
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._warn)

    def follow_setting(self) -> None:
        """Once `offload` is off, what fits comes back."""
        with self._lock:
            if self._bus.pool.host_limit():
                self._step_hooks = self._step_hooks or [
                    before_each_step(self._before_step),
                    after_each_step(self._after_step),
                ]
                return
            while self._step_hooks:
                self._step_hooks.pop().remove()
            if self._hooks or self._has_failed:
                self._sleep()
                self._has_failed = False

    def report(self) -> Report:
        """It never waits for another thread, and gives the last figures instead."""
        if self._lock.acquire(blocking=False):
            try:
                self._report = shield.unseen(self._steps.report) if self._hooks else Report()
            finally:
                self._lock.release()
        return self._report

    # Waking and sleeping

    def _shed(self, size: int, is_for_budget: bool) -> bool:
        """The pool calls it from inside an allocation, or as the budget is lowered."""
        with self._lock:
            self._has_overflowed = True
            if self._call is not None:
                self._call.is_in_doubt = True
            self._steps.placement.changes += 1
            if self._has_failed:
                return False
            if not self._hooks:
                self._wake()
            with self._failing_softly():
                return shield.unseen(self._meet_budget if is_for_budget else self._make_room, size)
            return False

    def _make_room(self, requested: int) -> bool:
        # Until a step has begun, nothing is known to be cold.
        return requested > 0 and self._steps.number > 0 and self._steps.shed(requested)

    def _meet_budget(self, excess: int) -> bool:
        placement = self._steps.placement
        placement.search_again()
        moved = placement.demote(placement.cold().all(), excess)
        return moved + (placement.demote_any(excess - moved) if moved < excess else 0) > 0

    def _wake(self) -> None:
        self._steps.number = self._steps.fitting = 0
        self._steps.placement.search_again()
        self._hooks = [
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(self._after_module, always_call=True),
        ]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _sleep(self) -> None:
        self._remove_hooks()
        self._end_call()
        self._steps.activations.end()
        self._steps.placement.arrange(0)
        self._steps.placement.training_since = None
        self._bus.pool.release_host_memory(self._bus.stream())

    def _forget(self) -> None:
        """A forked child cannot use the device."""
        self._remove_hooks()
        self._has_overflowed = False

    def _warn(self) -> None:
        if self._has_overflowed and not self._has_warned:
            self._has_warned = True
            warnings.warn(self.report().warning(self._device), stacklevel=1)

    # The hooks. `torch.compile` traces them, and must find nothing in them.

    def _before_module(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if (call := self._call) is None:
            has_work = self._has_streamed or not shield.is_in_backward()
        else:
            has_work = call.is_streaming or call.is_in_doubt or self._steps.models.knows(module)
        if has_work:
            self._run(self._enter, module)

    def _after_module(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling() or (call := self._call) is None:
            return
        call.returns += 1
        is_last = id(module) == call.module
        is_check = call.is_saving and (is_last or call.returns % call.model.calls_per_check == 0)
        if is_last or is_check or call.is_streaming:
            self._run(self._leave, module, output, is_check)

    def _before_step(self, optimizer: Optimizer, given: Any, named: Any) -> Any:
        """Returns other arguments for the step, if some of it is taken in pieces."""
        if torch.compiler.is_compiling() or not self._steps_in_pieces(optimizer):
            return None
        whole = given[0]  # Another device's hook may have put its own twin there.
        twin = twin_of(whole)
        closure = given[1] if len(given) > 1 else named.get("closure")

        def before_the_update() -> object:
            loss = closure() if closure else None
            vars(twin).update(vars(whole))
            with self._lock:
                self._steps.activations.end()
                shield.unseen(self._steps.stepper.step_host_state, whole, twin)
            return loss

        return (twin, before_the_update), {}

    def _steps_in_pieces(self, optimizer: Optimizer) -> bool:
        if not self._hooks or shield.is_transformed() or not self._is_ours(optimizer):
            return False
        return self._bus.pool.host_bytes() > 0 and is_separable(optimizer, self._step_hooks[0].id)

    def _after_step(self, optimizer: Optimizer, given: Any, named: Any) -> None:
        if not torch.compiler.is_compiling() and self._hooks:
            self._run(self._finish_step, optimizer)

    def _run(self, hook: Callable[..., None], *arguments: object) -> None:
        if not shield.is_transformed():
            with self._lock, self._failing_softly():
                shield.unseen(hook, *arguments)

    @contextlib.contextmanager
    def _failing_softly(self) -> Iterator[None]:
        """The job did not ask for this search of its objects, so must not fail because of it."""
        try:
            yield
        except (Warning, torch.AcceleratorError):
            raise
        except Exception as error:
            self._has_failed = True
            self._remove_hooks()
            self._call = None
            self._steps.streamer.end()
            warnings.warn(f"torch_pool stops offloading, and only spills: {error!r}", stacklevel=1)

    # What they do

    def _enter(self, module: torch.nn.Module) -> None:
        call = self._call
        if shield.is_in_backward():
            if (layer := self._recomputed(module)) is not None:
                self._steps.streamer.enter(layer)
            return
        if call is not None and call.thread != threading.get_ident():
            if self._bus.storages_of(module._parameters.values()):
                self._steps.streamer.stop()
            return
        if call is None or self._was_interrupted(call, module):
            call = self._begin_call(module)
        if call is not None and call.is_streaming:
            call.called.add(id(module))
            if (layer := call.model.layers.get(id(module))) is not None:
                self._steps.streamer.enter(layer)

    def _leave(self, module: torch.nn.Module, output: object, is_check: bool) -> None:
        call, steps = self._call, self._steps
        if call is None or call.thread != threading.get_ident() or shield.is_in_backward():
            return
        if call.is_streaming and (layer := call.model.layers.get(id(module))) is not None:
            steps.streamer.leave(layer, output)
        if is_check and not self._bus.is_capturing():
            steps.activations.check(output)
        if id(module) == call.module:
            steps.activations.leftovers.settle_before_backward(output)
            self._end_call()

    def _recomputed(self, module: torch.nn.Module) -> Layer | None:
        """Its layer, if checkpointing runs it again and its model is partly on the host."""
        for model in self._steps.models.ranked():
            if model.checked[1] and id(module) in model.layers and not self._bus.is_capturing():
                return model.layers[id(module)]
        return None

    def _was_interrupted(self, call: _Call, module: torch.nn.Module) -> bool:
        """Ctrl-C skips the hook that ends a call."""
        if not call.is_in_doubt and not self._steps.models.knows(module):
            return False
        call.is_in_doubt = False
        return call.module not in map(id, shield.running_modules()[1:])

    def _begin_call(self, module: torch.nn.Module) -> _Call | None:
        self._end_call()
        steps = self._steps
        # The hooks may have come in the middle of a call.
        is_inner = not steps.models.knows(module) and len(shield.running_modules()) > 1
        if is_inner or self._bus.is_capturing() or (model := steps.models.add(module)) is None:
            return None
        steps.before_call(model)
        if self._after_planning():
            return None
        call = self._call = _Call(model, id(module), threading.get_ident())
        call.is_saving = torch.is_grad_enabled()
        if steps.placement.has_host_bytes(model):
            call.is_streaming = self._has_streamed = True
            model.prepare_layers(module)
            steps.streamer.begin(model.order)
        return call

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and call.is_streaming:
            call.model.note_sweep(call.called, self._steps.streamer.end())

    def _finish_step(self, optimizer: Optimizer) -> None:
        if self._is_ours(optimizer):
            self._steps.after_optimizer(optimizer, is_separable(optimizer, self._step_hooks[0].id))
            self._after_planning()

    def _is_ours(self, optimizer: Optimizer) -> bool:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        is_here = any(weight.device == self._bus.where for weight in weights)
        return is_here and not shield.is_in_backward() and not self._bus.is_capturing()

    def _after_planning(self) -> bool:
        """Returns whether the hooks have gone."""
        if self._steps.number >= _STEPS_TO_SETTLE:
            self._warn()
        if self._steps.fitting >= _STEPS_TO_SLEEP:
            self._sleep()
        return not self._hooks
