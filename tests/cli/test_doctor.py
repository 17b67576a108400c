import re
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, compile_library, python, run

from torch_pool._loader.compiler import find_cuda_headers

ON_FAKE_DRIVER = """
import ctypes, sys, torch
from torch_pool._cli import main
ctypes.CDLL(sys.argv[1])
torch.cuda._device_count_nvml = lambda: 1
sys.exit(main(["doctor"]))
"""


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of PyTorch")
    source = ROOT / "tests/cli/fake_libcuda.cpp"
    calls = set(re.findall(r"X\((cu\w+)\)", (ROOT / "csrc/driver/cuda_api.h").read_text()))
    stubs = calls - set(re.findall(r"CUresult (\w+)\(", source.read_text()))
    flags = [f"-Wl,--defsym={name}{suffix}=succeed" for name in stubs for suffix in ("", "_v2")]
    output = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    include = f"-I{find_cuda_headers()[0]}"
    return compile_library(source, output, include, "-Wl,-soname,libcuda.so.1", *flags)


@pytest.mark.each_release
def test_without_a_gpu():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = run(sys.executable, "-m", "torch_pool", "doctor", env=hidden, check=False)
    assert result.returncode == 1
    assert re.search(rf"ok +PyTorch +{re.escape(torch.__version__)}", result.stdout)
    assert re.search(r"ok +binary", result.stdout)
    assert re.search(r"problem +GPU .*--simulate", result.stdout)


@pytest.mark.parametrize("way", ["script", "module"])
def test_a_bad_variable_is_a_problem(installed, way):
    script = Path(installed["env"]["PYTHONPATH"], "bin/torch-pool")
    command = [script] if way == "script" else [sys.executable, "-u", "-m", "torch_pool"]
    env = installed["env"] | {"TORCH_POOL": "budget=24"}
    result = run(*command, "doctor", env=env, cwd=installed["cwd"], check=False)
    assert result.returncode == 1
    assert re.search(r"problem +TORCH_POOL +budget: '24' has no unit", result.stdout)
    assert "Traceback" not in result.stderr


def test_an_old_driver_that_refuses_rdma_still_maps_pages(fake_driver):
    report = python(ON_FAKE_DRIVER, fake_driver).stdout
    assert "supports CUDA 12.4" in report
    assert re.search(r"ok +virtual memory +works", report)
    assert re.search(r"ok +fences +works", report)


def test_a_driver_that_is_not_ready_for_a_later_page_gets_plain_segments(fake_driver):
    code = """
    import ctypes, sys
    from torch_pool._loader.extension import native
    module = native()
    ctypes.CDLL(sys.argv[1])
    result = module.replay(module.Trace("a 1000 0\\na 200000000 0\\n"), 0, {}, lambda done: None)
    print(result.events, result.out_of_memory)
    """
    assert python(code, fake_driver).stdout == "2 None\n"


def test_a_driver_that_refuses_every_page(fake_driver):
    report = python(ON_FAKE_DRIVER, fake_driver, env={"REFUSE_ALL_PAGES": "1"}).stdout
    assert re.search(r"note +virtual memory +missing: .*plain segments", report)
