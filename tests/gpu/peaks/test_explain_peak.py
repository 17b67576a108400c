"""`explain_peak()`, with real GPU memory."""

import pytest
import torch
from peak_cases import *  # noqa: F403
from peak_cases import _no_leftovers  # noqa: F401
from planted_peaks import deep_model, peak_of

import torch_pool


@pytest.fixture
def device():
    return "cuda"


def test_the_peak_is_the_one_that_pytorch_counts():
    step = deep_model("cuda")
    step()
    torch.cuda.reset_peak_memory_stats()
    assert peak_of(step, "cuda").live_bytes == torch.cuda.max_memory_allocated()


def test_the_largest_batch_goes_by_the_budget():
    peaks = {rows: peak_of(deep_model("cuda", rows=rows), "cuda") for rows in (256, 512)}
    torch_pool.guard().configure(budget="1GiB")
    assert torch_pool.largest_batch(peaks) == pytest.approx(
        torch_pool.largest_batch(peaks, "1GiB"), abs=1
    )
