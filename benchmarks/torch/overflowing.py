"""Step time of less usual jobs under `offload`, beside what the bus allows and their rivals."""

import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import torch_pool
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import gibibytes
from benchmarks.harness.forking import context_with
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs import oversized, unusual
from benchmarks.programs.oversized import Job
from benchmarks.torch.offloading import built, bus_seconds, offloading, timed, unlimited
from torch_pool._core.sizes import MIB

_Row = dict[str, float | str]
_Builder = Callable[[], Job]
# Given the job and its budget, it returns the job that a user would run instead.
_Rival = Callable[[Job, int], Job]


def _spill_alone(job: Job, budget: int) -> Job:
    job.models.clear()
    job.step = lambda: None
    torch.cuda.empty_cache()
    torch_pool.enable(spill="16GiB", budget=budget)
    return built(unusual.experts)


def _offloaded_cache(job: Job, budget: int) -> Job:
    return built(functools.partial(unusual.long_cache, offloading=True))


def _device_map(job: Job, budget: int) -> Job:
    import accelerate

    places = accelerate.infer_auto_device_map(
        job.models[0].cpu(),
        max_memory={0: budget - 64 * MIB, "cpu": "64GiB"},
        no_split_module_classes=["LlamaDecoderLayer"],
    )
    accelerate.dispatch_model(job.models[0], places)
    return job


def _measure(build: _Builder, ratio: float, rival: _Rival | None) -> _Row:
    job = built(build)
    unit, need = unlimited(job)
    budget = int(need / ratio)
    crossings = 2 * job.steps * bus_seconds(need - budget)
    torch.cuda.empty_cache()
    with offloading():
        torch_pool.enable(budget=budget)
        time = timed(job.step, 8 if job.steps == 1 else 3, 3 if job.steps == 1 else 2)
    row: _Row = {"torch_pool": time / unit, "Bound": 1.5 * (1 + crossings / unit), "Rival": ""}
    if rival is not None:
        row["Rival"] = timed(rival(job, budget).step, 2) / unit
    return row


def _rank(rank: int, folder: str) -> _Row:
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_RAS_ENABLE="0")
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    return _measure(unusual.sharded, 2, None)


def _two_ranks() -> _Row:
    """They share the GPU, and reach each other through sockets."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2, get_context("fork")) as ranks,
    ):
        first, _ = ranks.map(_rank, range(2), [folder] * 2)
    return first


def _cost_of_the_gate() -> _Row:
    """A budget below what is held raises the gate, which stays up for some steps after."""
    job = built(functools.partial(oversized.gpt2_medium, 4, 2))
    ratios = []
    for _ in range(6):
        down = timed(job.step, 2)
        with offloading():
            idle = gibibytes(1)
            torch_pool.enable(budget=torch.cuda.memory_allocated() - 64 * MIB)
            torch_pool.enable(budget="off")
            del idle
            ratios.append(timed(job.step, 4) / down)
    return {"torch_pool": statistics.median(ratios), "Bound": 1.1, "Rival": ""}


JOBS: dict[str, Callable[[], _Row]] = {
    f"{name}: {ratio} times the budget": functools.partial(_measure, build, ratio, rival)
    for name, build, ratio, rival in [
        ("QLoRA", unusual.qlora, 1.5, None),
        ("Checkpointed, subclass of fused AdamW", unusual.own_adamw, 2, None),
        ("Checkpointed, default AdamW", unusual.default_adamw, 2, None),
        ("Checkpointed, Muon", unusual.muon, 2, None),
        ("Optimizer in the backward pass", unusual.optimizer_in_backward, 1.5, None),
        ("Training, compiled whole", unusual.compiled_whole, 1.25, None),
        ("Inference, compiled by blocks", unusual.compiled_blocks, 1.5, None),
        ("Decoding with experts", unusual.experts, 2, _spill_alone),
        ("Decoding with a long cache", unusual.long_cache, 1.5, _offloaded_cache),
        ("`generate`", unusual.generating, 1.2, _device_map),
    ]
} | {
    "Checkpointed, FSDP2 on two ranks: 2 times the budget": _two_ranks,
    "Bound by the host, with the gate up": _cost_of_the_gate,
}


def _enabled(name: str) -> _Row:
    torch_pool.enable()
    return JOBS[name]()


def run(bench: Bench) -> Tables:
    """Each run has a process of its own, since what another job had left would leave first."""
    bench.close()
    context = context_with(["transformers.models.llama.modeling_llama", "accelerate"])
    rows = {}
    for name in JOBS:
        rounds = []
        for _ in range(bench.rounds):
            with ProcessPoolExecutor(1, context) as worker:
                rounds.append(worker.submit(_enabled, name).result())
        rows[name] = {column: [each[column] for each in rounds] for column in rounds[0]}
    yield "overflowing", Table("Step time of other jobs, over that with no budget", rows, 2)
