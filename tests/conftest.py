import importlib.metadata
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, compile_against_torch, run

import torch_pool
from torch_pool._core import devices

pytest.register_assert_rewrite(
    "eviction_cases",
    "memory_cases",
    "pause_cases",
    "offload_cases",
    "offload_libraries",
    "peak_cases",
    "recompute_cases",
)


def pytest_addoption(parser):
    parser.addoption("--sanitize", action="store_true", help="run the C++ tests under sanitizers")
    parser.addoption("--slow", action="store_true", help="also run the tests that take longest")


def pytest_collection_modifyitems(items):
    """The C++ tests take longest, so they begin first, and no worker is left alone with them."""
    items.sort(key=lambda item: item.path.name != "test_native.py")


def _own_shared_folder():
    # A short path, because it is part of the names of sockets.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TORCH_POOL_TEST_FOLDER", folder)
        yield Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_real_jobs():
    yield from _own_shared_folder()


@pytest.fixture
def shared_folder():
    """Where the processes that this test starts find each other, and nobody else."""
    yield from _own_shared_folder()


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Device 0 runs on the simulated device, but the package takes it for a GPU."""
    device = torch_pool.SimulatedDevice("1GiB")._device
    monkeypatch.setattr(device, "is_simulated", False)
    monkeypatch.setattr(device, "current_stream", lambda: 0)
    monkeypatch.setitem(devices._GPUS, 0, device)
    return device


@pytest.fixture
def slow(request):
    if not request.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(scope="session")
def cpu_allocator(tmp_path_factory):
    """For `cpu_tensors_on`."""
    output = tmp_path_factory.mktemp("allocator") / "cpu.so"
    return str(compile_against_torch(ROOT / "tests/cpu_allocator.cpp", output))


@pytest.fixture(scope="session")
def unseen_writes(tmp_path_factory):
    """The folder of that extension."""
    folder = tmp_path_factory.mktemp("extension")
    needs = ["-DAT_PER_OPERATOR_HEADERS", "-ltorch_cpu", "-ltorch_python"]
    compile_against_torch(ROOT / "tests/unseen_writes.cpp", folder / "unseen_writes.so", *needs)
    return folder


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A copy of what a package is built from, so that building leaves the checkout alone."""
    copy = tmp_path_factory.mktemp("project")
    for name in ("csrc", "torch_pool"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (
        "setup.py",
        "pyproject.toml",
        "MANIFEST.in",
        "README.md",
        "_torch_pool_autoload.py",
    ):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="session")
def installed(project, tmp_path_factory):
    """Options for `run` that find a really installed package, and not the checkout."""
    if int(importlib.metadata.version("setuptools").split(".")[0]) < 71:
        pytest.skip("building without a network needs a newer setuptools")
    target = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, project)
    return {"env": {"PYTHONPATH": str(target)}, "cwd": tmp_path_factory.mktemp("elsewhere")}
