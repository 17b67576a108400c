import re
import sys
import time

import pytest
import torch
from gpu_support import gibibytes, mebibytes
from support import GIB, MIB, ROOT, run

import torch_pool

pytestmark = pytest.mark.filterwarnings("ignore:torch_pool ran out")


def test_a_model_trains_through_a_spike_with_the_same_losses():
    limited, free = (
        run(sys.executable, ROOT / "examples/spill.py", *how) for how in ([], ["unlimited"])
    )
    *losses, summary = limited.stdout.splitlines()
    assert (len(losses), losses) == (5, free.stdout.splitlines()[:-1])
    assert re.fullmatch(r"spilled [1-9]\d+ MiB at the peak, 0 now", summary)
    assert limited.stderr.count("to host memory") == 1


def test_only_the_shortfall_spills_and_it_goes_back_by_itself():
    torch_pool.enable(budget="1GiB", spill="1GiB")
    tensor = gibibytes(1.25).fill_(3)
    stats = torch_pool.stats()
    assert (stats.spilled_bytes, stats.held_bytes) == (256 * MIB, GIB)
    assert tensor.min().item() == 3
    with pytest.raises(torch.OutOfMemoryError, match="Spilling is limited"):
        gibibytes(1)
    assert torch.cuda.memory._snapshot()["segments"][0]["segment_pool_id"] == (0, 0)
    del tensor
    deadline = time.monotonic() + 30
    while torch_pool.stats().host_bytes and time.monotonic() < deadline:
        time.sleep(0.05)
    assert torch_pool.stats().host_bytes == 0


def test_unspill_keeps_the_address_and_the_contents():
    torch_pool.enable(budget="1GiB", spill="1GiB")
    spike = mebibytes(1000)
    survivor = torch.arange(32 * MIB, dtype=torch.int32, device="cuda")
    del spike
    assert torch_pool.unspill() == 104 * MIB
    assert torch.equal(survivor, torch.arange(32 * MIB, dtype=torch.int32, device="cuda"))
    assert torch_pool.stats().spilled_bytes == 0


def test_cudnn_benchmarking_does_not_spill():
    torch_pool.enable(budget="1.5GiB", spill="8GiB")
    images = torch.randn(32, 64, 202, 202, device="cuda")
    with torch.backends.cudnn.flags(True, benchmark=True):
        torch.nn.Conv2d(64, 64, 5, padding=2).cuda()(images)
    assert torch_pool.stats().peak_spilled_bytes == 0
