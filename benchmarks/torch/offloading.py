"""Step time of jobs that need more than their budget, beside what a user would do instead."""

import contextlib
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator

import torch

import torch_pool
from benchmarks.harness.allocators import POOL
from benchmarks.harness.bench import Bench
from benchmarks.harness.device import capped, gibibytes, is_out_of_memory, pin, seconds
from benchmarks.harness.tables import Table, Tables
from benchmarks.programs import oversized
from benchmarks.programs.oversized import Job
from torch_pool._core.sizes import GIB

_TIME = "Step time over no budget"
_SETTLING = 8
_Figures = dict[str, dict[str, float | None]]
_Builder = Callable[[], Job]


def timed(step: Callable[[], object], settling: int, steps: int = 3) -> float:
    for _ in range(settling):
        step()
    return statistics.median(seconds(step) for _ in range(steps))


def built(build: _Builder) -> Job:
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        return build()


@contextlib.contextmanager
def offloading(recompute: str = "auto") -> Iterator[None]:
    torch_pool.enable(offload="64GiB", recompute=recompute)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This job did not fit")
            yield
    finally:
        torch_pool.enable(budget="off")
        torch_pool.enable(offload="off", recompute="auto")


def _row(step: Callable[[], object], unit: float, settling: int) -> dict[str, float | None]:
    """The time is None if it runs out of memory."""
    try:
        timed(step, settling - 1, 1)
        torch.cuda.reset_peak_memory_stats()
        time: float | None = timed(step, 0, 2 if unit > 0.5 else 3) / unit
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        time = None
    stats = torch_pool.stats()
    return {
        _TIME: time,
        "GiB held": stats.peak_held_bytes / GIB,
        "GiB on the host": (
            stats.offloaded_weight_bytes
            + stats.offloaded_optimizer_bytes
            + stats.offloaded_activation_bytes
        )
        / GIB,
    }


def _settling(unit: float) -> int:
    """The plan follows the steps that the device has finished, and a long step has many passes."""
    return 4 if unit > 0.5 else _SETTLING


def unlimited(job: Job) -> tuple[float, int]:
    """The step time, and the bytes that a step needs."""
    job.step()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return timed(job.step, 1, 2), torch.cuda.max_memory_allocated()


def _training(build: _Builder, ratios: tuple[float, ...], has_rival: bool = False) -> _Figures:
    job = built(build)
    unit, need = unlimited(job)
    rows = {}
    with offloading():
        rows["fits"] = _row(job.step, unit, 1)
        for ratio in ratios:
            torch_pool.enable(budget=int(need / ratio))
            rows[f"needs {ratio} times the budget"] = _row(job.step, unit, _settling(unit))
    if has_rival:
        torch_pool.enable(budget=int(need / ratios[-1]))
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            rows["`save_on_cpu` instead"] = _row(job.step, unit, 1)
        torch._C._host_emptyCache()
    torch_pool.enable(budget="off")
    return rows


def bus_seconds(size: int) -> float:
    (host,), on_device = pin(1, GIB), gibibytes(1)
    return timed(functools.partial(on_device.copy_, host), 1) * size / GIB


def _accelerate(model: torch.nn.Module) -> None:
    import accelerate

    accelerate.cpu_offload(model, torch.device("cuda"))


def _diffusers(model: torch.nn.Module) -> None:
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(
        model,
        torch.device("cuda"),
        offload_type="block_level",
        num_blocks_per_group=1,
        use_stream=True,
    )


def _inference(rival: Callable[[torch.nn.Module], None] | None) -> dict[str, float | None]:
    """Over the larger of its compute time and the time that its weights take over the bus."""
    job = built(oversized.long_inference)
    weights = sum(each.nbytes for each in job.models[0].parameters())
    unit = max(timed(job.step, 1, 1), bus_seconds(weights))
    if rival is not None:
        rival(job.models[0])
        torch.cuda.empty_cache()
    with offloading() if rival is None else contextlib.nullcontext():
        torch_pool.enable(budget=weights // 2)
        row = _row(job.step, unit, 5 if rival is None else 1)
    torch_pool.enable(budget="off")
    return row


def _pipeline() -> _Figures:
    """An encoder, a model that is called eight times and a decoder, of 3.4 GiB each, in 5 GiB."""
    calls = {}
    for name, count in {"encoder": 1, "denoiser": 8, "decoder": 1}.items():
        with torch.device("cuda"):
            with torch_pool.region(name):
                model = oversized.transformer(1, 16)
            calls[name] = oversized.calling(model, 1, 4096, count)

    def step() -> None:
        for call in calls.values():
            call()

    def by_hand() -> None:
        for name, call in calls.items():
            torch_pool.resume(name)
            call()
            torch_pool.pause(name)

    unit = timed(step, 1, 2)
    for name in calls:
        torch_pool.pause(name)
    torch_pool.enable(budget="5GiB")
    paused = _row(by_hand, unit, 2)
    torch_pool.enable(budget="off")
    torch_pool.resume(free_host_memory=True)
    with offloading():
        torch_pool.enable(budget="5GiB")
        return {"one fits": _row(step, unit, 3), "pausing each by hand instead": paused}


def _samples_a_second(batch: int, budget: float, offloads: bool) -> float:
    """Of GPT-2 medium. Zero if it runs out of memory."""
    with offloading() if offloads else contextlib.nullcontext(), capped(budget):
        job = built(functools.partial(oversized.gpt2_medium, batch=batch))
        try:
            return batch / timed(job.step, _SETTLING if offloads else 1, 3)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return 0


def _largest_fast_batch(bench: Bench, allocator: str, full_speed: Callable[[int], float]) -> int:
    def is_fast(batch: int) -> bool:
        speed = bench.team.call(allocator, _samples_a_second, batch, 16 * GIB, allocator == POOL)
        return speed > 0 and speed >= 0.8 * full_speed(batch)

    batch = 4
    while batch > 0 and not is_fast(batch):
        batch -= 1
    while batch >= 4 and is_fast(batch + 1):
        batch += 1
    return batch


def _measurements() -> dict[str, Callable[[], _Figures]]:
    training = functools.partial(functools.partial, _training)
    return {
        "GPT-2 medium": training(oversized.gpt2_medium, (1.1,), has_rival=True),
        "LoRA": training(oversized.lora, (1.1,)),
        "Checkpointed": training(oversized.checkpointed, (1.1, 1.25, 1.5)),
        "Inference": _inference_rows,
        "Pipeline": _pipeline,
    }


def _inference_rows() -> _Figures:
    return {
        "weights of twice the budget": _inference(None),
        "accelerate's `cpu_offload` instead": _inference(_accelerate),
        "diffusers' group offloading instead": _inference(_diffusers),
    }


def run(bench: Bench) -> Tables:
    rows: dict[str, dict[str, list[float | None]]] = {}
    for job, measure in _measurements().items():
        rounds = bench.team.only(POOL).interleave(measure)[POOL]
        for name, figures in rounds[0].items():
            rows[f"{job}: {name}"] = {key: [each[name][key] for each in rounds] for key in figures}
    yield "offloading", Table("Jobs that do not fit", rows, 2)

    @functools.cache
    def full_speed(batch: int) -> float:
        return bench.team.call(bench.team.names[0], _samples_a_second, batch, math.inf, False)

    batches = {name: [_largest_fast_batch(bench, name, full_speed)] for name in bench.team.names}
    title = "The largest batch of GPT-2 medium that trains in 16 GiB at 80% of full speed"
    yield "fast_batch", Table(title, {"Sequences": batches}, machine=bench.conditions(1))
