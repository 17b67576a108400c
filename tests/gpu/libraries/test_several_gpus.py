"""Two ranks, on two GPUs or on one, get the stock allocator's results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import printed_by_ranks

from torch_pool._core.gpus import gpu_count

ON_ONE_GPU = ["ddp", "fsdp", "offloaded_fsdp", "recomputed_fsdp", "captured_all_reduce"]
STARTS = {
    "stock": ({"TORCH_POOL": "0"}, []),
    "early": ({"TORCH_POOL": "slack=0"}, []),
    "late": ({"TORCH_POOL": "0"}, ["--late"]),
    "early, asked to register": ({"TORCH_POOL": "slack=0", "NCCL_GRAPH_REGISTER": "1"}, []),
    "late, asked to register": ({"TORCH_POOL": "0", "NCCL_GRAPH_REGISTER": "1"}, ["--late"]),
}


def results(start, ranks, *arguments):
    """What each rank printed, and the value of NCCL_GRAPH_REGISTER that NCCL would find in each."""
    variables, flags = STARTS[start]
    printed = printed_by_ranks(ranks, *arguments, *flags, env=variables)
    return printed, [rank.pop("graph_register") for rank in printed]


def expect_the_same(stock, ours, scenarios):
    assert [rank["allocator"] for rank in stock] == ["native"] * len(stock)
    assert all(len(set(stock[0][name])) >= 4 for name in scenarios)
    assert ours == [rank | {"allocator": "torch_pool", "moved": True} for rank in stock]


def compare(ranks, *scenarios):
    stock, ours = (results(start, ranks, *scenarios)[0] for start in ("stock", "early"))
    expect_the_same(stock, ours, scenarios)


@pytest.fixture(scope="module")
def on_one_gpu():
    """The runs go side by side, because most of their time is spent starting."""
    with ThreadPoolExecutor(len(STARTS)) as threads:
        return {each: threads.submit(results, each, 2, "--one-gpu", *ON_ONE_GPU) for each in STARTS}


@pytest.mark.parametrize("start", [each for each in STARTS if each != "stock"])
def test_two_ranks_on_one_gpu(on_one_gpu, start):
    ours, graph_register = on_one_gpu[start].result()
    expect_the_same(on_one_gpu["stock"].result()[0], ours, ON_ONE_GPU)
    assert graph_register == ["0", "0"]


@pytest.mark.skipif(gpu_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "scenario", ["ddp", "fsdp", "captured_all_reduce", "peer_copies", "symmetric_memory"]
)
def test_two_gpus(scenario):
    if scenario == "symmetric_memory" and not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("needs peer access between GPUs 0 and 1")
    compare(2, scenario)


def test_the_same_program_with_one_rank():
    """It keeps the program working on machines that cannot run the tests above."""
    compare(1, "ddp", "fsdp", "captured_all_reduce", "peer_copies")
