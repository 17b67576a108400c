"""Two ranks on two GPUs get the stock allocator's results."""

import json
import re
import sys

import pytest
import torch
from support import ROOT, run

from torch_pool._core.gpus import gpu_count


def results(setting, ranks, *scenarios):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    env = {"TORCH_POOL": setting, "NCCL_SOCKET_IFNAME": "lo"}
    program = ROOT / "tests/gpu/programs/several_gpus.py"
    output = run(*torchrun, program, *scenarios, env=env, timeout=300).stdout
    return json.loads(re.search("results: (.*)", output)[1])


def compare(ranks, *scenarios):
    stock, ours = (results(setting, ranks, *scenarios) for setting in ("0", "slack=0"))
    assert [rank.pop("allocator") for rank in stock] == ["native"] * ranks
    assert [rank.pop("allocator") for rank in ours] == ["torch_pool"] * ranks
    assert all(len(set(stock[0][name])) >= 4 for name in scenarios)
    assert ours == stock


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
