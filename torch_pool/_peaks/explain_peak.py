"""What made the peak?"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch_pool._explaining.explain import device_for, name_of, running_frames
from torch_pool._explaining.explanation import Owner
from torch_pool._loader.extension import native
from torch_pool._peaks.peak import Peak
from torch_pool._peaks.step import Step

if TYPE_CHECKING:
    import torch

    from torch_pool import _native
    from torch_pool._peaks.sites import Sites


@contextlib.contextmanager
def explain_peak(device: int | str | torch.device | None = None) -> Iterator[Peak]:
    """Watch a block of code. Afterwards, the `Peak` tells what was live when most was.

    `device` is as for `explain()`. It needs no `enable()`, and the block may run out of memory.
    """
    from torch_pool._peaks.sites import Sites

    where, sites = device_for(device), Sites()
    watcher, earlier = _watcher_for(where, sites)
    peak, has_failed = Peak(name_of(where)), True
    watcher.start()
    try:
        yield peak
        has_failed = False
    finally:
        peak._read = functools.partial(Step, watcher.stop(has_failed), sites, earlier)


def _watcher_for(where: torch.device, sites: Sites) -> tuple[_native.StepWatcher, list[Owner]]:
    """It knows what is live now. The list has the owner of each of those blocks."""
    import torch

    from torch_pool._explaining.census import tally_on

    claims = tally_on(where, running_frames()).claims()
    if where.type == "cuda":
        live = torch.cuda.memory_allocated(where)
    else:
        live = sum(storage.nbytes() for storage, _ in claims)
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    watcher = native().StepWatcher(str(where), live, sites.locate, set_compiler)
    for storage, _ in claims:
        watcher.add_earlier(storage._cdata)
    return watcher, [owner for _, owner in claims]
