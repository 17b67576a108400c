"""Finding the GPUs where NVML cannot, against a stand-in driver."""

import os

import pytest
from support import ROOT, compile_library, needs_cuda_build, python

pytestmark = [needs_cuda_build, pytest.mark.each_release]

ENABLE = """
import os, torch
torch._C._cuda_getDeviceCount = lambda: os._exit(7)  # This call would start CUDA.
torch.cuda._raw_device_count_nvml = lambda: -1
import torch_pool
if torch_pool.is_enabled():
    torch_pool.stats(0)
print(os.getpid(), torch_pool.is_enabled())
"""


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    compile_library(ROOT / "tests/core/counting_libcuda.cpp", folder / "libcuda.so.1")
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))


@pytest.mark.parametrize(
    ("visible", "count"),
    [("MIG-1234", 1), ("MIG-1234", 0), ("0", 1)],
    ids=["MIG", "unknown MIG identifier", "no NVML"],
)
def test_enabling_starts_cuda_only_in_a_child(library_path, tmp_path, visible, count):
    env = {
        "LD_LIBRARY_PATH": library_path,
        "CUDA_VISIBLE_DEVICES": visible,
        "GPU_COUNT": str(count),
        "STARTS": str(tmp_path / "starts"),
        "TORCH_POOL": f"trace={tmp_path}/job.trace",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    process, enabled = python(ENABLE, env=env).stdout.split()
    assert enabled == str(count > 0)
    (starter,) = (tmp_path / "starts").read_text().split()
    assert starter != process
