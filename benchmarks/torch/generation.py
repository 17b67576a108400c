"""Tokens a second at a batch of one, where the host's time for each kernel sets the pace."""

import statistics

import torch

from benchmarks.harness.bench import Bench
from benchmarks.harness.device import seconds
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs.workloads import small_batch_generator

_TOKENS = 16


def _tokens_a_second() -> float:
    with torch.device("cuda"):
        generate = small_batch_generator(_TOKENS)
        generate()
        return statistics.median(_TOKENS / seconds(generate) for _ in range(6))


def run(bench: Bench) -> Tables:
    bench.team.prepare(_tokens_a_second)
    rows = {"Batch of 1": bench.team.interleave(_tokens_a_second)}
    yield "generation", Table("Tokens a second", rows, 1)
