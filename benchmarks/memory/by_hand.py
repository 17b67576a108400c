"""`d_malloc` against CUDA's own allocators, from C++."""

from benchmarks.harness import extensions
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.tables import Tables, from_columns


def _nanoseconds() -> dict[str, float]:
    calls = extensions.load(extensions.BY_HAND)
    return {
        "cudaMalloc": calls.malloc(),
        "cudaMallocAsync": calls.malloc_async(),
        "d_malloc": calls.manager(),
    }


def run(bench: Bench) -> Tables:
    extensions.build(extensions.BY_HAND)
    runs = {"Nanoseconds": bench.team.only(POOL).interleave(_nanoseconds)[POOL]}
    yield "by_hand", from_columns("One allocation or free from C++", runs, 0)
