"""Starting, forking and ending a process, and the surroundings that it may find."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_support import program
from support import GIB, python, run

USE = "torch.ones(1 << 20, device='cuda')"


@pytest.mark.parametrize("variable", ["", "page_size=32MiB"])
@pytest.mark.parametrize("imports", ["torch, torch_pool", "torch_pool, torch"])
def test_either_order_of_imports(installed, imports, variable):
    code = f"import {imports}; print(torch_pool.is_enabled()); torch_pool.enable(); {USE}"
    env = installed["env"] | {"TORCH_POOL": variable}
    result = python(
        f"{code}; print(torch.cuda.memory_reserved() >> 20)", env=env, cwd=installed["cwd"]
    )
    assert result.stdout.split() == (["True", "32"] if variable else ["False", "4"])


@pytest.mark.parametrize(
    ("options", "fraction"),
    [
        ("expandable_segments:True,max_split_size_mb:128,per_process_memory_fraction:0.5", 0.5),
        ("backend:cudaMallocAsync", 1.0),
    ],
)
def test_pytorchs_own_options_do_not_get_in_the_way(options, fraction):
    code = f"""
    import torch, torch_pool
    torch_pool.enable()
    {USE}
    print(torch_pool.stats().pages_created, torch.cuda.get_per_process_memory_fraction())
    print(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])
    """
    result = python(code, env={"PYTORCH_CUDA_ALLOC_CONF": options})
    assert result.stdout == f"2 {fraction}\n{options}\n"


@pytest.mark.parametrize("setup", ["", "torch.cuda._device_count_nvml = lambda: -1"])
def test_enabling_does_not_spoil_a_later_fork(setup):
    """NVML gives that answer under a `MIG-` identifier."""
    code = f"""
    import os, torch, torch_pool
    {setup}
    torch_pool.enable()
    if os.fork() == 0:
        {USE}
        print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), flush=True)
        os._exit(0)
    os.wait()
    """
    assert python(code).stdout == f"0 {4 << 20}\n"


def test_forked_children_drop_inherited_tensors():
    assert program("fork.py").stdout == "0 6 True\n"


def test_exit_is_silent_with_everything_alive(user_library):
    with ThreadPoolExecutor(4) as several:
        results = list(
            several.map(lambda _: program("leave_everything.py", user_library), range(20))
        )
    assert {result.stdout + result.stderr for result in results} == {""}


def test_a_limited_address_space():
    code = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_AS, ({64 * GIB}, {64 * GIB}))
    import torch, torch_pool
    torch_pool.enable()
    for round in range(12):
        kept = [torch.ones(64 << 20, device="cuda") for _ in range(16)][::2]
        kept.append(torch.ones((512 + 64 * round) << 20, device="cuda"))
        assert all(tensor.min() == 1 for tensor in kept)
        del kept
    print(torch_pool.stats().pages_moved > 0)
    """
    assert python(code).stdout == "True\n"


def test_the_doctor_finds_a_healthy_gpu():
    report = run(sys.executable, "-m", "torch_pool", "doctor").stdout
    assert re.search(r"ok +virtual memory +works", report)
    assert re.search(r"ok +sharing +works", report)
    assert re.search(r"ok +spilling +works", report)


def test_a_trace_replays_on_the_gpu():
    command = [sys.executable, "-m", "torch_pool", "replay", "offload_streams", "--json"]
    report = json.loads(run(*command, "--capacity", "1.5GiB").stdout)
    assert report["fits"]
    assert not report["simulated"]
    assert report["peak_live_bytes"] <= report["peak_reserved_bytes"] <= 1.5 * GIB
