"""Takes an optimizer's step a few parameters at a time, for those whose state is on the host.

While one piece is updated, the next comes in and the last goes out, so the state crosses the bus
once each way, and both ways at once. Kernels that read it in place take twice as long, or more.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import Optimizer, _global_optimizer_pre_hooks

from torch_pool._offloading.bus import Bus, Storage
from torch_pool._offloading.staging import Staged

# These update each parameter by itself, so the results are the same in any pieces.
_SEPARABLE = (optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.NAdam)
_SEPARABLE += (optim.RAdam, optim.RMSprop, optim.SGD)  # type: ignore[assignment]
PIECE = 128 << 20
# One coming in, one going out, and one being updated beside its temporaries.
_PIECES_AT_ONCE = 6

_Piece = dict[int, list[Storage]]  # Each parameter's state on the host, by its `id`.


def is_separable(optimizer: Optimizer, own_hook: int) -> bool:
    """No hook of the job's may come after `own_hook`, because it might change the step."""
    later = [hook for number, hook in _global_optimizer_pre_hooks.items() if number > own_hook]
    later += optimizer._optimizer_step_pre_hooks.values()
    is_last = all(getattr(hook, "__module__", "").startswith("torch_pool.") for hook in later)
    is_plain = type(optimizer) in _SEPARABLE and not optimizer.defaults.get("differentiable")
    return is_last and is_plain and type(optimizer).step.__module__.startswith("torch.optim")


def twin_of(optimizer: Optimizer) -> Any:
    """It shares the state. Giving it fewer parameters leaves the job's own optimizer whole."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    return twin


def _groups(optimizer: Optimizer, chosen: set[int], is_in: bool) -> list[dict[str, Any]]:
    groups = (
        {**group, "params": [each for each in group["params"] if (id(each) in chosen) == is_in]}
        for group in optimizer.param_groups
    )
    return [group for group in groups if group["params"]]


class Stepper:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.busy: set[int] = set()  # The storages that point at their copies.

    def step_host_state(self, optimizer: Optimizer, twin: Any) -> None:
        """Update those parameters, and leave the others to `twin`."""
        done: set[int] = set()
        leaving: deque[list[Staged]] = deque()
        start = self._bus.stopwatch.mark()
        try:
            pieces = deque(self._pieces(optimizer))
            coming = self._fetch(pieces[0]) if pieces else []
            while pieces:
                piece, staged = pieces.popleft(), coming
                if len(leaving) > 1:
                    self._finish(leaving.popleft())
                coming = self._fetch(pieces[0]) if pieces else []
                leaving.append(staged)
                self._update(optimizer, twin, set(piece), staged)
                done |= set(piece)
        finally:
            while leaving:
                self._finish(leaving.popleft())
            coming = staged = []
            self._set_optional(0)
            self._bus.stopwatch.add_since(start)
            twin.param_groups = _groups(optimizer, done, False)

    def _pieces(self, optimizer: Optimizer) -> list[_Piece]:
        bus = self._bus
        most = bus.spare() // _PIECES_AT_ONCE
        pieces: list[_Piece] = []
        filled = 0
        for weight in (each for group in optimizer.param_groups for each in group["params"]):
            if weight.grad is None or bus.storage_of(weight) is None:
                continue
            state = optimizer.state.get(weight, {})
            # A view's storage may be another parameter's too.
            whole = [
                each for each in state.values() if torch.is_tensor(each) and not each._is_view()
            ]
            away = bus.not_all_here(bus.storages_of(whole))
            if not 0 < (size := sum(each.nbytes() for each in away)) <= most:
                continue
            if not pieces or filled + size > min(most, PIECE):
                pieces.append({})
                filled = 0
            pieces[-1][id(weight)] = away
            filled += size
        return pieces

    def _fetch(self, piece: _Piece) -> list[Staged]:
        staged = []
        with contextlib.suppress(torch.OutOfMemoryError):
            for storage in (each for storages in piece.values() for each in storages):
                self._set_optional(self._bus.optional + storage.nbytes())
                staged.append(Staged(self._bus, storage))
        return staged

    def _update(
        self, optimizer: Optimizer, twin: Any, chosen: set[int], staged: list[Staged]
    ) -> None:
        self.busy = {each.storage._cdata for each in staged}
        try:
            for each in staged:
                each.enter()
            twin.param_groups = _groups(optimizer, chosen, True)
            type(optimizer).step.__wrapped__(twin)  # type: ignore[attr-defined]
        finally:
            for each in staged:
                each.leave(write_back=True)
            self.busy = set()

    def _finish(self, staged: list[Staged]) -> None:
        size = sum(each.size for each in staged)
        while staged:
            staged.pop().wait()
        self._set_optional(max(0, self._bus.optional - size))

    def _set_optional(self, size: int) -> None:
        self._bus.optional = size
        self._bus.spare()
