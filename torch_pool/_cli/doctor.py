"""The `doctor` command."""

import os
import platform
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

import torch_pool
from torch_pool._core.gpus import missing_cuda
from torch_pool._core.settings import parse_variable
from torch_pool._core.sizes import format_size
from torch_pool._loader import cache, compiler
from torch_pool._loader.extension import native


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    verdict: str = "ok"  # Or "note" for a limit, or "problem" if torch_pool cannot run.


def run(variable: str) -> int:
    """Print what was found. Returns 1 if torch_pool cannot be enabled with TORCH_POOL=variable."""
    healthy = True
    for finding in _findings(variable):
        print(f"{finding.verdict:<8}{finding.topic:<17}{finding.text}", flush=True)
        healthy &= finding.verdict != "problem"
    return 0 if healthy else 1


def _findings(variable: str) -> Iterator[Finding]:
    import torch

    yield Finding("torch_pool", f"{torch_pool.__version__}, Python {platform.python_version()}")
    if reason := cache.unsupported_torch():
        yield Finding("PyTorch", reason, "problem")
        return
    yield Finding("PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}")
    # A missing build tool is a problem only if the native module has yet to be compiled.
    verdict = "note" if cache.existing_binary() else "problem"
    yield _check("compiler", compiler.find_compiler, verdict)
    yield _check("ninja", compiler.find_ninja, verdict)
    if torch.version.cuda is not None:
        yield _check("CUDA headers", _header_folders, verdict)
    build = _check("binary", lambda: native().__file__, "problem")
    yield build
    yield _variable(variable)
    yield from _environment()
    if reason := missing_cuda():
        yield Finding("GPU", f"{reason}. `replay --simulate` works without one.", "problem")
    elif build.verdict == "ok":
        yield _check("driver", _driver_version, "problem")
        for device in range(torch.cuda.device_count()):
            yield from _device(device)


def _check(topic: str, probe: Callable[[], str], verdict: str) -> Finding:
    try:
        return Finding(topic, probe())
    except (compiler.ToolchainError, RuntimeError, ImportError) as error:
        return Finding(topic, str(error), verdict)


def _header_folders() -> str:
    return ", ".join(map(str, compiler.find_cuda_headers()))


def _driver_version() -> str:
    major, minor = divmod(native().driver_version() // 10, 100)
    return f"supports CUDA {major}.{minor}"


def _variable(value: str) -> Finding:
    try:
        parse_variable(value)
    except ValueError as error:
        return Finding("TORCH_POOL", str(error).removeprefix("TORCH_POOL: "), "problem")
    if not metadata.entry_points(group="torch.backends", name="torch_pool"):
        advice = "the package is not installed; run `pip install .`, or import torch_pool"
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        advice = "unset TORCH_DEVICE_BACKEND_AUTOLOAD, or import torch_pool"
    else:
        return Finding("TORCH_POOL", value or "unset")
    return Finding("TORCH_POOL", f"has no effect on its own: {advice}", "note")


def _environment() -> Iterator[Finding]:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if os.environ.get(name):
            advice = "of its device options, only per_process_memory_fraction applies"
            yield Finding("options", f"{name} is set; {advice}", "note")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        advice = "the pool will map more often; `ulimit -v unlimited` avoids that"
        yield Finding("addresses", f"limited to {format_size(limit)}, so {advice}", "note")


_ABILITIES = {
    "virtual_memory": (
        "virtual memory",
        "the pool falls back to plain segments; update the driver, or on a vGPU turn on unified"
        " memory",
    ),
    "fences": (
        "fences",
        "streams share memory only at the limit; check nvidia-smi",
    ),
    "exports_pages": (
        "sharing",
        "create tensors for other processes inside `with torch_pool.plain_memory():`",
    ),
    "host_pages": ("spilling", "the spill setting has no effect; update the driver"),
}


def _device(device: int) -> Iterator[Finding]:
    try:
        found = native().examine(device)
    except RuntimeError as error:
        yield Finding(f"GPU {device}", f"{error}; check nvidia-smi", "problem")
        return
    sizes = f"{format_size(found['capacity'])}, in pages of {format_size(found['granularity'])}"
    yield Finding(f"GPU {device}", sizes)
    for key, (topic, advice) in _ABILITIES.items():
        if found[key]:
            yield Finding(f"  {topic}", "works")
        else:
            yield Finding(f"  {topic}", f"missing: {advice}", "note")
