"""The `growth_warning` setting: a look at each GPU's live bytes after each optimizer step."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from torch_pool._control.guard import guard
from torch_pool._control.stats import stats
from torch_pool._core.devices import resolve
from torch_pool._explaining.growth import GrowthWatch
from torch_pool._loader.extension import native

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_watches: dict[int, GrowthWatch | None] = {}
_hook: RemovableHandle | None = None


def warn_of_growth(is_on: bool) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    global _hook
    if is_on and _hook is None:
        _hook = register_optimizer_step_post_hook(_after_step)
    elif not is_on and _hook is not None:
        _hook.remove()
        _hook = None
        _watches.clear()


def _after_step(*arguments: object) -> None:
    import torch

    if torch.compiler.is_compiling():
        return
    for device, live in enumerate(native().live_bytes()):
        try:
            warning = watch.after_step(live) if live and (watch := _watch_of(device)) else None
        except Exception as error:
            # The job did not ask for this check, so must not fail because of it.
            _watches[device] = None
            warning = f"torch_pool stops watching for growth on GPU {device}: {error!r}"
        if warning:
            warnings.warn(warning, stacklevel=3)


def _watch_of(device: int) -> GrowthWatch | None:
    if device not in _watches:
        _watches[device] = GrowthWatch(f"GPU {device}", lambda: _room(device))
    return _watches[device]


def _room(device: int) -> int:
    account = guard(device).stats()
    most = account.held_bytes + account.device_free_bytes
    on_host = resolve(device).core.host_limit()
    return max(0, min(most, account.budget or most) + on_host - stats(device).peak_live_bytes)
