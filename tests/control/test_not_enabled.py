"""Without `enable()`, a call that is meant to affect tensors says that it does not."""

import pytest

import torch_pool
from torch_pool._core import enabled

CALLS = {
    "budget": lambda device: setattr(torch_pool.guard(device), "budget", "512MiB"),
    "configure": lambda device: torch_pool.guard(device).configure(on_oom="wait_and_retry"),
    "add_hook": lambda device: torch_pool.guard(device).add_hook(print),
    "reserve": lambda device: torch_pool.reserve("2MiB", device),
    "pause": lambda device: torch_pool.pause(device=device),
    "unspill": lambda device: torch_pool.unspill(device),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_warns_at_the_callers_line(pretend_gpu, name):
    with pytest.warns(UserWarning, match="^tensors .* torch_pool is not enabled") as caught:
        CALLS[name](0)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", CALLS)
def test_a_simulated_device_and_an_enabled_gpu_do_not(pretend_gpu, monkeypatch, recwarn, name):
    monkeypatch.setattr("os.environ", {})
    CALLS[name](torch_pool.SimulatedDevice("1GiB"))
    monkeypatch.setattr(enabled, "_enabled", True)
    CALLS[name](0)
    assert list(recwarn) == []


def test_the_setting_still_covers_memory_by_hand(pretend_gpu):
    with pytest.warns(UserWarning, match="tensors are not covered"):
        torch_pool.guard(0).budget = "8MiB"
    with pytest.raises(torch_pool.BudgetExceeded):
        torch_pool.DevicePtr.alloc("16MiB", 0)
