"""What torch_pool does about the variables that make NCCL register memory."""

import os

import pytest
import torch

import torch_pool
from torch_pool._core import enabled, nccl

GRAPHS = "NCCL_GRAPH_REGISTER"
OLD_HOOK = "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
HOOK = f"TORCH_{OLD_HOOK}"

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def make_safe(monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    monkeypatch.setattr(nccl, "registration", nccl._Registration())
    return nccl.registration.make_safe


@pytest.mark.parametrize("settings", [{}, {"virtual_memory": False}])
def test_graph_registration_is_off_unless_the_user_chose(make_safe, settings):
    assert make_safe(settings) == settings
    assert os.environ[GRAPHS] == "0"


def test_a_users_choice_stays_and_is_warned_of_once_there_are_pages(make_safe):
    os.environ[GRAPHS] = "1"
    make_safe({"virtual_memory": False})
    make_safe({})
    with pytest.warns(UserWarning, match="may give wrong results"):
        make_safe({"virtual_memory": True})
    make_safe({})
    assert os.environ[GRAPHS] == "1"


def test_a_choice_in_nccls_own_file_stays_too(make_safe, tmp_path):
    (tmp_path / "nccl.conf").write_text(f"# {GRAPHS}=0\nNCCL_DEBUG=WARN\n{GRAPHS}=1\n")
    with pytest.warns(UserWarning, match="may give wrong results"):
        make_safe({})
    assert GRAPHS not in os.environ


@pytest.mark.parametrize("variable", [HOOK, OLD_HOOK])
def test_either_spelling_of_the_hook_turns_paging_off_for_good(make_safe, monkeypatch, variable):
    os.environ[variable] = "True"
    with pytest.warns(UserWarning, match=f"^{variable} registers"):
        assert make_safe({}) == {"virtual_memory": False}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert make_safe({"virtual_memory": True}) == {"virtual_memory": False}


def test_the_newer_spelling_wins(make_safe):
    os.environ.update({HOOK: "0", OLD_HOOK: "1"})
    assert make_safe({}) == {}


def test_a_hook_set_after_cuda_started_leaves_paging_on(make_safe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    os.environ[HOOK] = "1"
    assert make_safe({}) == {}


def test_a_guard_cannot_turn_paging_on_under_the_hook(pretend_gpu, monkeypatch):
    monkeypatch.setattr(enabled, "_enabled", True)
    os.environ[HOOK] = "1"
    with pytest.warns(UserWarning, match="registered pages cannot move"):
        torch_pool.guard(0).configure(virtual_memory=True)
    _pointer = torch_pool.DevicePtr.alloc("8MiB", 0)
    assert pretend_gpu.core.stats()["pages_created"] == 0


def test_a_pause_warns_if_graphs_may_be_registered(pretend_gpu, monkeypatch):
    monkeypatch.setattr(enabled, "_enabled", True)
    torch_pool.pause(device=0), torch_pool.resume(device=0)
    os.environ[GRAPHS] = "1"
    with pytest.warns(UserWarning, match="wrong results after resume") as caught:
        torch_pool.pause(device=0)
    assert caught[0].filename == __file__
