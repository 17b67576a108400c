"""What the tests with and without a GPU share."""

import fcntl
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
GIB = 1 << 30

# The first line of a script in which `enable()` works without a GPU.
PRETEND_GPU = "import torch, torch_pool; torch.cuda._device_count_nvml = lambda: 1\n"
needs_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None, reason="needs a CUDA build of PyTorch"
)


def run(*command, env=None, check=True, timeout=900, **options):
    """Run a command that sees this checkout, and none of the caller's allocator settings."""
    ignored = ("TORCH_POOL", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "NCCL_GRAPH_REGISTER")
    base = {name: value for name, value in os.environ.items() if name not in ignored}
    base["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), base.get("PYTHONPATH")]))
    result = subprocess.run(
        [str(part) for part in command],
        env=base | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def native_cases(pattern="*_test.cpp"):
    files = sorted((ROOT / "tests" / "native").rglob(pattern))
    return [name for file in files for name in re.findall(r"^TEST\((\w+)", file.read_text(), re.M)]


def build_native(variant, *variables):
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    make = ["make", jobs, "-C", ROOT / "tests/native", f"VARIANT={variant}", *variables]
    folder = ROOT / "build" / f"native-{variant}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each of pytest's workers asks for the build.
        run(*make, timeout=3000)
    return folder / "tests"


def compile_library(source, output, *flags):
    run(os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", output, *flags)
    return output


def compile_against_torch(source, output, *libraries):
    folder = Path(importlib.util.find_spec("torch").origin).parent
    flags = ["-std=c++20", f"-I{folder}/include", f"-I{sysconfig.get_path('include')}"]
    return compile_library(source, output, *flags, f"-L{folder}/lib", "-lc10", *libraries)
