"""Turning the allocator on. The swap itself needs a CUDA build of PyTorch, but no GPU."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import PRETEND_GPU, ROOT, needs_cuda_build, python, run

import torch_pool

pytestmark = pytest.mark.each_release

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SHOW_SETTINGS = "torch_pool._loader.extension.native().configure = print\n"


def test_importing_loads_neither_torch_nor_the_binary():
    assert python("import sys, torch_pool; print('torch' in sys.modules)").stdout == "False\n"


def test_without_a_gpu_it_says_what_to_do():
    result = python("import torch_pool; torch_pool.enable()", env=NO_GPU, check=False)
    assert "RuntimeError: torch_pool cannot be enabled" in result.stderr
    assert "--simulate" in result.stderr
    result = run(sys.executable, "-m", "torch_pool", "replay", "x", env=NO_GPU, check=False)
    assert "Add --simulate" in result.stderr


def test_a_bad_setting_changes_nothing():
    with pytest.raises(ValueError, match="did you mean 'max_pending'"):
        torch_pool.enable(maxpending="1GiB")
    assert not torch_pool.is_enabled()
    with pytest.raises(RuntimeError, match="not enabled"):
        torch_pool.stats()
    with torch_pool.plain_memory():
        assert not torch_pool.is_enabled()


@pytest.mark.parametrize("imports", ["torch", "torch, torch_pool", "torch_pool, torch"])
def test_the_variable_without_a_gpu_warns_once(installed, imports):
    env = installed["env"] | NO_GPU | {"TORCH_POOL": "1"}
    result = python(f"import {imports}", env=env, cwd=installed["cwd"])
    assert result.stderr.count("UserWarning: TORCH_POOL is set, but has no effect") == 1


@pytest.mark.parametrize("imports", ["torch", "torch_pool"])
def test_a_bad_variable_ends_in_its_own_message(installed, imports):
    env = installed["env"] | {"TORCH_POOL": "budget=24"}
    result = python(f"import {imports}", env=env, cwd=installed["cwd"], check=False)
    assert result.returncode == 1
    assert "TORCH_POOL: budget: '24' has no unit" in result.stderr.splitlines()[-1]
    assert "AUTOLOAD" not in result.stderr


def test_an_installed_package_stays_unloaded_without_the_variable(installed):
    code = "import sys, torch; print([m for m in sys.modules if 'torch_pool' in m])"
    assert python(code, **installed).stdout == "['_torch_pool_autoload']\n"


@needs_cuda_build
@pytest.mark.parametrize("options", ["", "backend:native", "expandable_segments:True"])
def test_the_swap_touches_no_cuda_state(options):
    code = """
torch_pool.enable(slack="1%")
torch_pool.enable()
torch.cuda.empty_cache()
held = torch_pool.stats().held_bytes
print(torch.cuda.get_allocator_backend(), torch.cuda.is_initialized(), held)
"""
    result = python(PRETEND_GPU + code, env=NO_GPU | {"PYTORCH_CUDA_ALLOC_CONF": options})
    assert result.stdout == "torch_pool False 0\n"


@needs_cuda_build
def test_arguments_override_the_variable_and_later_calls_change_only_what_they_name():
    code = """
import os
os.environ["TORCH_POOL"] = "slack=1%,page_size=2MiB"
torch_pool.enable(slack="2%")
torch_pool.enable(fences=False)
"""
    first = {"fences": True, "slack": 0.02, "page_size": 2 << 20}
    assert python(PRETEND_GPU + SHOW_SETTINGS + code).stdout == f"{first}\n{{'fences': False}}\n"


@needs_cuda_build
def test_ipython_loads_it_as_an_extension(tmp_path):
    code = """
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell("%load_ext torch_pool")
print(torch.cuda.get_allocator_backend())
"""
    assert python(PRETEND_GPU + code, env={"IPYTHONDIR": str(tmp_path)}).stdout == "torch_pool\n"


@needs_cuda_build
def test_old_tensors_of_every_kind_can_be_looked_over():
    code = """
from torch_pool._pytorch.install import _adopt_storages
torch_pool.enable()
dense = torch.ones(2, 2)
others = [dense.to_sparse(), dense.to_mkldnn(), dense.to("meta"), torch.UntypedStorage(1)]
print(torch.func.vmap(lambda row: _adopt_storages() or row)(dense).resize_(8).shape)
"""
    assert python(PRETEND_GPU + code).stdout == "torch.Size([8])\n"


@needs_cuda_build
@pytest.mark.parametrize(
    ("before", "answer"), [("", False), ("torch.cuda.graph_pool_handle()", True)]
)
def test_it_knows_whether_a_graph_may_have_been_captured(before, answer):
    code = f"{before}\nprint(torch_pool._loader.extension.native().may_have_captured())"
    assert python(PRETEND_GPU + code).stdout == f"{answer}\n"


@needs_cuda_build
def test_the_nccl_registration_hook_turns_paging_off():
    code = SHOW_SETTINGS + "torch_pool.enable()"
    result = python(PRETEND_GPU + code, env={"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"})
    assert result.stdout == "{'fences': True, 'virtual_memory': False}\n"
    assert "registered pages cannot move" in result.stderr


@needs_cuda_build
def test_nccls_variables_are_read_again_as_cuda_starts():
    code = """
import os
torch.cuda._queued_calls.clear()
torch_pool.enable()
os.environ["NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
for call, _ in torch.cuda._queued_calls:
    call()
print(os.environ["NCCL_GRAPH_REGISTER"])
"""
    lines = python(PRETEND_GPU + SHOW_SETTINGS + code).stdout.splitlines()
    assert lines == ["{'fences': True}", "{'virtual_memory': False}", "0"]


@needs_cuda_build
def test_no_virtual_of_this_release_is_left_to_the_stock_class():
    include = Path(torch.__file__).parent / "include"
    headers = ["c10/cuda/CUDACachingAllocator.h", "c10/core/CachingDeviceAllocator.h"]
    text = re.sub("//.*", "", "".join((include / name).read_text() for name in headers))
    virtuals = set(re.findall(r"virtual\s[^(~]*?(\w+)\(", text))
    adapter = re.sub("(#|//).*", "", (ROOT / "csrc/torch/allocator.h").read_text())
    ours = set(re.findall(r"(\w+)\([^;{]*?override", adapter))
    assert len(virtuals) > 40
    # The first belongs to another class, and the second asks the driver.
    assert virtuals - ours == {"Execute", "getMemoryInfo"}
