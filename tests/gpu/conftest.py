"""These tests run with torch_pool enabled, and need a GPU of 32 GiB or more to themselves."""

import gc
import re

import pytest
import torch
from support import ROOT, compile_library

import torch_pool
from torch_pool._core.gpus import missing_cuda

DEFAULTS = {"page_size": "auto", "slack": "auto", "max_pending": "off", "budget": "off"}
DEFAULTS |= {
    "headroom": "auto",
    "on_oom": "fail",
    "oom_timeout": 60,
    "spill": "off",
    "offload": "off",
    "recompute": "auto",
    "pinned": "on",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_card: no other process may use the GPU meanwhile")


def pytest_terminal_summary(terminalreporter):
    reasons = " ".join(str(each.longrepr[2]) for each in terminalreporter.stats.get("skipped", []))
    if missing := sorted(set(re.findall(r"could not import '(\w+)", reasons))):
        terminalreporter.write_line(
            f"NOT TESTED, because they are not installed: {', '.join(missing)}."
            " docs/developing.md says how to add them.",
            yellow=True,
        )


@pytest.fixture(scope="session", autouse=True)
def _enabled():
    if reason := missing_cuda():
        pytest.exit(f"these tests need a GPU: {reason}", returncode=1)
    torch_pool.enable()


def _empty_the_device():
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _fresh_pool():
    _empty_the_device()
    torch_pool.enable(**DEFAULTS, fences=True, virtual_memory=True)
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.reset_peak_memory_stats()
    yield
    _empty_the_device()


@pytest.fixture(scope="session")
def user_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("allocator") / "user.so"
    return str(compile_library(ROOT / "tests/gpu/user_allocator.cpp", output))
