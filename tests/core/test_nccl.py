"""What torch_pool does about the variables that make NCCL register memory."""

import os
from types import SimpleNamespace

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


@pytest.fixture
def started(monkeypatch):
    """NCCL is in use. A test sets `captured` if a graph has been captured too."""
    state = SimpleNamespace(captured=False)
    state.may_have_captured = lambda: state.captured
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_backend", "nccl")
    monkeypatch.setattr(nccl, "native", lambda: state)
    return state


def test_graph_registration_is_switched_off(make_safe):
    assert make_safe({}) == {}
    assert os.environ[GRAPHS] == "0"


def test_a_users_choice_stays_only_until_there_are_pages(make_safe):
    os.environ[GRAPHS] = "1"
    make_safe({"virtual_memory": False})
    make_safe({})
    assert os.environ[GRAPHS] == "1"
    with pytest.warns(UserWarning, match=f"has set {GRAPHS} to 0"):
        assert make_safe({"virtual_memory": True}) == {"virtual_memory": True}
    assert os.environ[GRAPHS] == "0"


def test_a_choice_in_nccls_own_file_is_overridden_too(make_safe, tmp_path):
    (tmp_path / "nccl.conf").write_text(f"# {GRAPHS}=0\nNCCL_DEBUG=WARN\n{GRAPHS}=1\n")
    with pytest.warns(UserWarning, match=f"has set {GRAPHS} to 0"):
        make_safe({})
    assert os.environ[GRAPHS] == "0"


def test_a_process_group_from_before_keeps_the_pages(make_safe, started):
    nccl.registration.note_late_start()
    assert make_safe({}) == {}
    assert os.environ[GRAPHS] == "0"
    started.captured = True
    assert make_safe({}) == {}


@pytest.mark.parametrize("cause", ["a capture", "no local registration"])
def test_there_are_no_pages_if_nccl_may_have_chosen_to_register_them(make_safe, started, cause):
    if cause == "a capture":
        started.captured = True
    else:
        os.environ["NCCL_LOCAL_REGISTER"] = "0"
    with pytest.warns(UserWarning, match="before init_process_group"):
        assert make_safe({}) == {"virtual_memory": False}
    assert make_safe({"virtual_memory": True}) == {"virtual_memory": False}


def test_an_earlier_capture_does_no_harm_if_registration_was_off(make_safe, started):
    started.captured, os.environ[GRAPHS] = True, "0"
    assert make_safe({}) == {}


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
