"""Libraries that call CUDA by themselves, in the same process as PyTorch."""

import os
import re
from pathlib import Path

import pytest
from gpu_support import program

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
