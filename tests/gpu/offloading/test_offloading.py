"""The cases that the simulated device has too, and what only a GPU can show."""

import gc
import os
import sys

import offload_jobs as jobs
import pytest
import torch
from gpu_support import enabled, keep_busy, program
from offload_cases import *  # noqa: F403
from offload_cases import Bench
from offload_libraries import *  # noqa: F403
from pause_cases import *  # noqa: F403
from recompute_cases import *  # noqa: F403
from support import MIB, ROOT, run


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setitem(os.environ, "CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    made = Bench(torch.device("cuda", 0), 0)
    torch.use_deterministic_algorithms(True)
    # The workspaces of cuBLAS are no part of a job's own size.
    list(jobs.training(jobs.wide(made.where, 1), [4]))
    yield made
    torch.use_deterministic_algorithms(False)
    made.close()


@pytest.mark.parametrize("recompute", ["on", "off"])
@pytest.mark.parametrize("make", [jobs.deep, jobs.wide])
def test_with_a_slow_side_stream(bench, make, recompute):
    def call(block, x):
        if block not in model.blocks[::3]:
            return block(x)
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            keep_busy(0.005)
            y = block(x)
        main.wait_stream(side)
        x.record_stream(side)
        y.record_stream(main)
        return y

    def job(where):
        nonlocal model
        model = make(where, call=call)
        yield from jobs.training(model, 8192 if make is jobs.deep else jobs.ROWS)
        model = None

    model, side = None, torch.cuda.Stream()
    list(job(bench.where))
    bench.settings["recompute"] = recompute
    assert any(each.host_bytes for each in bench.compare(job, 0.7))


def test_a_graph_is_captured_and_replayed_beside_offloaded_weights(bench):
    def job(where):
        model, graph = jobs.wide(where, 24).eval(), torch.cuda.CUDAGraph()
        x = jobs.batch(model, jobs.ROWS)
        with torch.no_grad():
            yield from (model(x).sum() for _ in range(4))
            with torch.cuda.graph(graph):
                y = model(x)
            for _ in range(3):
                graph.replay()
                yield y.sum() + model(x).sum()

    torch.manual_seed(0)
    assert any(each.offloaded_weight_bytes for each in bench.compare(job, 0.4))


def test_a_graph_is_captured_on_the_stream_of_dropped_tensors(bench):
    def job(where):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            model = jobs.Stack(where, 64, 32)
            loss = model(jobs.batch(model, 8192)).square().mean()
            dropped.append(bench.stats().dropped_bytes)
            bench.guard.budget = None
            with torch.cuda.graph(graph, stream=side):
                gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            eager = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            graph.replay()
            sums = [each.sum() for each in (*eager, *gradients)]
        side.synchronize()
        return sums

    dropped = []
    expected, _ = bench.run(job)
    gc.collect()
    bench.limit(150 * MIB, offload="off", recompute="on")
    assert bench.run(job)[0] == expected
    assert dropped[1] > 0


def test_a_model_that_is_compiled_whole_sends_its_activations(bench):
    def job(where):
        return jobs.training(compiled(where), 8192)

    def compiled(where):
        torch.compiler.reset()
        return torch.compile(jobs.Stack(where, 256, 8))

    last = bench.compare(job, 0.7)[-1]
    assert (last.offloaded_activation_bytes > 0, last.offload_step_spilled_bytes) == (True, 0)


def test_weights_on_the_host_can_be_sent_to_another_process():
    assert program("offloaded_share.py", timeout=120).stdout == "the same\n"


def test_the_example():
    example = ROOT / "examples/offload.py"
    limited = enabled(example, env={"TORCH_POOL": "budget=2500MiB,offload=8GiB"})
    free = run(sys.executable, example)
    assert (len(limited.stdout.splitlines()), limited.stdout) == (8, free.stdout)
    assert limited.stderr.count("This job did not fit") == 1
