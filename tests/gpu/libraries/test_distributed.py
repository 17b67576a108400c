import re
import sys

import pytest
from gpu_support import program
from support import ROOT, python, run


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_the_example_trains_under_torchrun(strategy, backend, ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    example = [ROOT / "examples/distributed.py", f"--strategy={strategy}", f"--backend={backend}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    output = run(*torchrun, *example, env=loopback, timeout=300).stdout
    first, last = map(float, re.search(r"loss went from (\S+) to (\S+)", output).groups())
    assert last < first


def test_a_captured_collective_survives_churn():
    result = program("graphed_collective.py", env={"NCCL_SOCKET_IFNAME": "lo"}, timeout=300)
    assert result.stdout.endswith("True True\n")


def test_calls_that_visit_every_device_create_no_context():
    code = """
    import torch, torch_pool
    torch_pool.enable()
    cuda = torch.cuda
    calls = [cuda.init, cuda.memory._record_memory_history, cuda.empty_cache]
    for call in (*calls, cuda.memory_snapshot, cuda.memory_stats, torch_pool.stats):
        call()
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    assert python(code).stdout.split() == ["False"] * 6


def test_a_register_hook_set_after_enabling_gets_plain_segments():
    code = """
    import os, torch, torch_pool
    torch_pool.enable()
    os.environ["NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    tensor = torch.ones(1 << 24, device="cuda")
    print(torch_pool.stats().pages_created, os.environ["NCCL_GRAPH_REGISTER"])
    """
    result = python(code)
    assert result.stdout == "0 0\n"
    assert "registered pages cannot move" in result.stderr
