"""`explain_peak()`, on the CPU's tensors. tests/gpu/peaks does it on a GPU."""

import sys

import pytest
import torch
from peak_cases import *  # noqa: F403
from peak_cases import _no_leftovers  # noqa: F401
from planted_peaks import deep_model, peak_of
from support import ROOT, run

import torch_pool

pytestmark = pytest.mark.each_release


@pytest.fixture
def device():
    return "cpu"


def test_it_is_not_known_before_the_block_ends():
    with torch_pool.explain_peak("cpu") as peak:
        assert "not yet known" in repr(peak)
        with pytest.raises(torch_pool.Error, match="after the `with` block"):
            _ = peak.owners
    assert peak.moment.phase == "start"


def test_it_does_not_nest_with_itself_or_the_profiler():
    for outer in (torch_pool.explain_peak("cpu"), torch.profiler.profile()):
        refusal = pytest.raises(torch_pool.Error, match="cannot run inside")
        with outer, refusal, torch_pool.explain_peak("cpu"):
            pass
    assert peak_of(deep_model("cpu"), "cpu").moment.phase == "backward"


def test_it_draws_the_step(tmp_path):
    peak = peak_of(deep_model("cpu"), "cpu")
    peak.plot(tmp_path / "step.svg")
    assert "saved activations" in (tmp_path / "step.svg").read_text()
    with pytest.raises(ValueError, match="must end in the picture's format"):
        peak.plot(tmp_path / "step.txt")


def test_the_largest_batch_refuses_what_it_cannot_answer():
    peak = peak_of(deep_model("cpu", rows=8), "cpu")
    for peaks, capacity, words in (
        ({8: peak}, "1GiB", "two batch sizes"),
        ({8: peak, 16: peak}, "1GiB", "needed no more memory"),
        ({8: peak, 16: peak}, None, "give the capacity"),
        ({8: peak, 16: peak}, 24, "has no unit"),
    ):
        with pytest.raises(ValueError, match=words):
            torch_pool.largest_batch(peaks, capacity)


def test_the_example_prints_what_the_guide_shows():
    output = run(
        sys.executable, ROOT / "examples/explain_peak.py", env={"CUDA_VISIBLE_DEVICES": ""}
    ).stdout
    assert output.splitlines()[0] in (ROOT / "docs/peak.md").read_text()
    assert output.endswith("The largest batch in 4 GiB is 47\n")
