"""Real jobs in too little room for all of them. This process takes the rest of the GPU."""

import json
import sys

import pytest
import torch
from eviction_cases import *  # noqa: F403
from eviction_cases import TENSORS
from gpu_support import gibibytes
from jobs import JobError, at_once, jobs, soon
from support import GIB, MIB, run

from torch_pool._cli.statuses import read_statuses

pytestmark = pytest.mark.whole_card

START = """
import os, random
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch, torch_pool
from torch import nn

torch_pool.enable(cooperate=True, oom_timeout=20)
torch.use_deterministic_algorithms(True)

def filled(gibibytes, value=7):
    return torch.full([int(gibibytes * (1 << 28))], value, dtype=torch.int32, device="cuda")

def new_trainer():
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)
        model = nn.Sequential(nn.Embedding(8000, 512), layers, nn.Linear(512, 8000))
    optimizer, shapes = torch.optim.AdamW(model.parameters()), random.Random(0)

    def step(batch=48):
        tokens = torch.randint(8000, (batch, shapes.randint(300, 500)), device="cuda")
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step

def train(steps):
    step = new_trainer()
    return [step() for _ in range(steps)]

# The context, cuBLAS and the kernels take their memory before the room is measured out.
new_trainer()(1)
filled(0.01).min().item()
import gc; gc.collect()
torch.cuda.empty_cache()
"""


@pytest.fixture
def start(shared_folder):
    with jobs() as start_job:

        def start_several(count, code=START):
            started = [start_job("pass") for _ in range(count)]
            at_once(started, code)
            return started

        yield start_several


def all_but(size):
    torch.cuda.empty_cache()
    return gibibytes((torch.cuda.mem_get_info()[0] - size) // (2 * MIB) * 2 / 1024)


@pytest.fixture
def servers(start):
    code = f"""
import torch, torch_pool
torch_pool.enable(cooperate=True, oom_timeout=20)
where, device, UNIT = "cuda", 0, 128 << 20
{TENSORS}
add(warm := load(1)), values(warm), warm[0].max(), warm[0] + 1, warm.clear()
torch.cuda.empty_cache()
"""
    ballast = []

    def start_in_little_room(count):
        started = start(count, code)
        ballast.append(all_but(4 * GIB))
        return started

    return start_in_little_room


def status_of(job):
    return next(status for status in read_statuses() if status.pid == job.pid)


def test_training_jobs_that_peak_at_once_get_the_same_losses_as_alone(start):
    alone, *sweep = start(5)
    losses, peak = alone.run("result = train(25), torch.cuda.max_memory_allocated()")
    alone.run("gc.collect(); torch.cuda.empty_cache()")
    _ballast = all_but(1.5 * peak + GIB)
    assert at_once(sweep, "result = train(25)") == [losses] * 4


def test_a_job_that_is_moved_in_its_backward_pass_gets_the_right_gradients(start):
    """The first job holds 2.5 GiB of 6 and wants 2.5 more. The second holds 2 and wants 3 more."""
    first, second = start(2)
    _ballast = all_but(6 * GIB)
    first.run("torch_pool.enable(priority=1); kept = filled(2.5)")
    second.start("""
    weights = torch.ones(1 << 28, device="cuda", requires_grad=True)
    weights.register_hook(lambda gradient: filled(3).min().item() and None)
    weights[:1000].sum().backward()
    result = weights.grad.sum().item(), weights.min().item()
    """)
    soon(lambda: status_of(second).waited_for > 2 * GIB and status_of(second).live >= 2 * GIB)
    assert first.run("result = filled(2.5, 9).min().item(), kept.min().item()") == (9, 7)
    first.run("del kept")
    assert second.finish() == (1000, 1)
    assert second.run("result = torch_pool.stats().host_bytes") > 0


def test_models_in_turn_train_as_they_do_alone(start):
    alone, *pair = start(3)
    losses = alone.run("step = new_trainer(); result = [step(4) for _ in range(3)]")
    alone.run("del step; gc.collect(); torch.cuda.empty_cache()")
    _ballast = all_but(7 * GIB)
    for job in pair:
        job.run("with torch_pool.turn(): step, weights = new_trainer(), filled(4)")
    code = """
    with torch_pool.turn():
        result = step(4), weights.min().item(), torch.cuda.memory_reserved() > weights.nbytes
    """
    for loss in losses:
        assert at_once(pair, code) == [(loss, 7, True)] * 2


def test_a_server_that_only_replays_a_graph_gets_its_memory_back_with_every_write(servers):
    server, other = servers(2)
    server.run("""
    weights, graph = load(20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add(each[12345:12346] for each in weights)
    """)
    other.run("weights = load(20)")
    for _ in range(3):
        assert server.run("result = held()") <= 12
        assert server.run("graph.replay(); result = held()") >= 20
        other.run("add(weights)")
    assert server.run("result = values(weights)") == {0, 3}


def test_jobs_start_beside_a_cache_that_fills_the_card(shared_folder):
    torch.cuda.empty_cache()
    with jobs() as start_job:
        holder, *late = (start_job("import torch, torch_pool") for _ in range(4))
        at_once([holder, *late], "torch_pool.enable(cooperate=True)")
        holder.run("""
        torch.zeros(1, device="cuda")
        torch.empty(torch.cuda.mem_get_info()[0] - (300 << 20), dtype=torch.uint8, device="cuda")
        """)
        assert at_once(late, "result = torch.ones(1 << 28, device='cuda').max().item()") == [1] * 3


def test_a_lenders_capture_survives_and_the_lender_is_named(start):
    lender, borrower = start(2)
    _ballast = all_but(6 * GIB)
    lender.run("""
    x, graph = filled(0.01), torch.cuda.CUDAGraph()
    x.add_(0)
    filled(4)
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    graph.capture_begin()
    x.add_(1)
    """)
    with pytest.raises(JobError, match=rf"Process {lender.pid} .* it was asked"):
        borrower.run("torch_pool.enable(oom_timeout=0.5); filled(4)")
    lender.run("x.add_(1); graph.capture_end()")
    assert borrower.run("result = filled(4).min().item()") == 7
    assert lender.run("graph.replay(); result = x.min().item()") == 9


def test_top_and_trim_and_a_neighbour_that_is_killed(start):
    holder, waiter = start(2)
    ballast = all_but(6 * GIB)
    holder.run("(block := torch_pool.turn()).__enter__(); kept = filled(4); filled(0.5)")
    run(sys.executable, "-m", "torch_pool", "trim", holder.pid)
    assert status_of(holder).idle < 128 * MIB
    waiter.start("result = filled(4).min().item()")
    soon(lambda: status_of(waiter).waited_for > 3 * GIB)
    gpus = json.loads(run(sys.executable, "-m", "torch_pool", "top", "--json").stdout)["gpus"]
    holder.kill()
    assert waiter.finish() == 7
    (gpu,) = (each for each in gpus if each["processes"])
    assert gpu["uuid"] == str(torch.cuda.get_device_properties(0).uuid)
    assert {holder.pid, waiter.pid} <= {each["pid"] for each in gpu["processes"]}
    listed = sum(each["held_bytes"] for each in gpu["processes"])
    assert gpu["other_bytes"] + listed > ballast.nbytes + 4 * GIB
