"""Libraries that call CUDA by themselves, in the same process as PyTorch."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch
from gpu_support import mebibytes, program
from support import ROOT, compile_library

import torch_pool

TIGHT = {"TORCH_POOL": "slack=0"}


@pytest.mark.parametrize(
    ("library", "package"), [("the_runtime", "cuda.bindings"), ("cupy", "cupy"), ("jax", "jax")]
)
def test_a_foreign_capture_survives(library, package):
    pytest.importorskip(package)
    assert program("foreign_capture.py", library, env=TIGHT, timeout=180).stdout == "torch_pool\n"


@pytest.mark.parametrize(
    "state", ["roomy", "spilling", pytest.param("full", marks=pytest.mark.whole_card)]
)
def test_tensors_outlive_a_destroyed_stream(state):
    pytest.importorskip("cuda.bindings")
    # The C library then overwrites what is freed, so that using a dead handle crashes.
    result = program("destroyed_stream.py", state, env={"MALLOC_PERTURB_": "165"}, timeout=180)
    assert result.stdout == f"{state == 'spilling'} 0\n"


@pytest.mark.parametrize("memory", ["on_another_stream", "on_the_kernels_stream", "pinned"])
def test_allocating_never_waits_for_a_long_kernel(memory):
    result = program("beside_a_long_kernel.py", memory, env={"TORCH_POOL": "1"}, timeout=180)
    assert result.stdout == "torch_pool\n"


def test_the_nccl2_backend_finds_no_pages_to_register(tmp_path):
    """A stand-in takes the snapshot, as that backend does for its first communicator."""
    library = compile_library(ROOT / "tests/gpu/libraries/like_nccl2.cpp", tmp_path / "nccl2.so")
    with torch_pool.region("unregistered"):
        paged = mebibytes(8)
    with torch_pool.plain_memory():
        plain = mebibytes(32)
    seen = []
    look = ctypes.CFUNCTYPE(None)(lambda: seen.extend(torch.cuda.memory_snapshot()))
    ctypes.PyDLL(str(library)).call_from_nccl2(look)
    addresses = {segment["address"] for segment in seen}
    assert plain.data_ptr() in addresses
    assert not any(segment["is_expandable"] for segment in seen)
    assert paged.data_ptr() in {segment["address"] for segment in torch.cuda.memory_snapshot()}


@pytest.mark.whole_card
@pytest.mark.parametrize("mode", ["preload", "torch"])
def test_torch_memory_saver_pauses_and_resumes(mode):
    saver = pytest.importorskip("torch_memory_saver")
    # Its library needs the CUDA runtime before PyTorch has loaded that.
    runtime = re.search(r"(/.*)/libcudart\.so", Path("/proc/self/maps").read_text())[1]
    folders = os.pathsep.join(filter(None, [runtime, os.environ.get("LD_LIBRARY_PATH")]))
    env = {"TORCH_POOL": "1", "LD_LIBRARY_PATH": folders}
    if mode == "preload":
        with saver.configure_subprocess():
            env["LD_PRELOAD"] = os.environ["LD_PRELOAD"]
    assert program("memory_saver.py", mode, env=env, timeout=180).stdout.endswith("torch_pool\n")
