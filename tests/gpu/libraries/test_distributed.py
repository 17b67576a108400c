import re

import pytest
from gpu_support import program, torchrun
from support import ROOT, python


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_the_example_trains_under_torchrun(strategy, backend, ranks):
    example = [ROOT / "examples/distributed.py", f"--strategy={strategy}", f"--backend={backend}"]
    output = torchrun(ranks, *example, env={"GLOO_SOCKET_IFNAME": "lo"})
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
    print(torch_pool.stats().pages_created)
    """
    result = python(code)
    assert result.stdout == "0\n"
    assert "registered pages cannot move" in result.stderr


def test_graph_registration_that_is_turned_on_late_is_off_again_in_a_capture():
    code = """
    import ctypes, os, torch, torch_pool
    torch_pool.enable()
    tensor = torch.ones(8, device="cuda")
    os.environ["NCCL_GRAPH_REGISTER"] = "1"
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor += 1
        print(getenv(b"NCCL_GRAPH_REGISTER").decode())
    """
    assert python(code).stdout == "0\n"


def test_enabling_after_a_captured_collective_gets_plain_segments():
    code = """
    import torch, torch_pool, torch.distributed as dist
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.ones(8, device="cuda")
    dist.all_reduce(tensor)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor.add_(1))
    dist.destroy_process_group()
    torch_pool.enable()
    tensor = torch.ones(1 << 24, device="cuda")
    print("pages:", torch_pool.stats().pages_created)
    """
    result = python(code, env={"NCCL_SOCKET_IFNAME": "lo"})
    assert result.stdout.endswith("pages: 0\n")
    assert "may have read NCCL_GRAPH_REGISTER" in result.stderr


def test_a_custom_all_reduce_can_export_the_tensors_of_a_graph(tmp_path):
    (tmp_path / "custom_all_reduce.py").write_text(
        "import ctypes\n"
        "def exports(tensor):\n"
        "    pointer, handle = ctypes.c_uint64(tensor.data_ptr()), (ctypes.c_char * 64)()\n"
        "    return ctypes.CDLL('libcuda.so.1').cuIpcGetMemHandle(handle, pointer) == 0\n"
    )
    code = """
    import torch, torch_pool
    torch_pool.enable()
    before = torch.ones(1 << 24, device="cuda")
    from custom_all_reduce import exports
    outside = before + 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        inside = outside + 1
    print(*map(exports, (before, outside, inside)))
    """
    assert python(code, cwd=tmp_path).stdout == "False True True\n"
