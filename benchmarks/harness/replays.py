"""The shipped traces, ready to replay through `c10` under this process's allocator."""

import functools
from typing import Any

from benchmarks.harness import extensions
from torch_pool._tracing.jobs import read_trace

# A replay reads the clock once for this many allocations and frees.
STRETCH = 128


@functools.cache
def shipped(name: str) -> Any:
    return extensions.load(extensions.C10_REPLAY).Trace(read_trace(name))
