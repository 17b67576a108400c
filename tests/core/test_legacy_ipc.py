"""Which imports make the pool use plain memory."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest

from torch_pool._core import legacy_ipc

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def switches(monkeypatch, tmp_path):
    """A package called `engine` can be imported. The list gets an entry for each switch."""
    (tmp_path / "engine").mkdir()
    for name in ("__init__", "layers", "custom_all_reduce"):
        (tmp_path / "engine" / f"{name}.py").touch()
    calls = []
    native = SimpleNamespace(use_plain_outside_regions=lambda: calls.append("plain"))
    monkeypatch.setattr(legacy_ipc, "native", lambda: native)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    yield calls
    for name in [name for name in sys.modules if name.split(".")[0] == "engine"]:
        del sys.modules[name]


@pytest.mark.parametrize("options", ["", "expandable_segments:False"])
def test_only_the_all_reduce_gets_plain_memory_and_the_environment_stays(
    switches, monkeypatch, options
):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", options)
    environment = dict(os.environ)
    legacy_ipc.watch_for_legacy_ipc()
    importlib.import_module("engine.layers")
    assert switches == []
    with pytest.warns(UserWarning, match=r"engine\.custom_all_reduce exports"):
        importlib.import_module("engine.custom_all_reduce")
    assert switches == ["plain"]
    assert dict(os.environ) == environment


def test_an_earlier_import_counts(switches):
    importlib.import_module("engine.custom_all_reduce")
    with pytest.warns(UserWarning, match="plain cudaMalloc"):
        legacy_ipc.watch_for_legacy_ipc()
    assert switches == ["plain"]


def test_a_library_that_is_told_of_mapped_memory_gets_it(switches, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    legacy_ipc.watch_for_legacy_ipc()
    importlib.import_module("engine.custom_all_reduce")
    assert switches == []
