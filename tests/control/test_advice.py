"""The remedy in an out-of-memory message is one that works."""

import random
import re

import pytest
from support import MIB

import torch_pool
from torch_pool import DevicePtr, SimulatedDevice

pytestmark = pytest.mark.filterwarnings("ignore:torch_pool ran out of memory")


def failure_of(job, neighbour=0, **settings):
    """The message, or None if the job fits. The neighbour comes after the job's first tensor."""
    device = SimulatedDevice("1GiB", **settings)
    _first = DevicePtr.alloc("2MiB", device)
    device.neighbour_bytes = min(neighbour, device.free_bytes)
    try:
        job(device)
    except torch_pool.OutOfMemoryError as error:
        return str(error)
    return None


def advice_in(message):
    return dict(re.findall(r"(\w+)=(\d+MiB)", message))


def scattered(seed, total):
    """A job that frees some of its blocks, and then brings its live bytes to `total`."""

    def job(device):
        choices = random.Random(seed)
        blocks = [DevicePtr.alloc(choices.randrange(1, 12 * MIB), device) for _ in range(40)]
        blocks = choices.sample(blocks, 25)
        DevicePtr.alloc(total - sum(block.nbytes for block in blocks), device)

    return job


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("name", "total", "neighbour", "settings"),
    [
        ("budget", 700, 0, {"budget": "512MiB"}),
        ("reserve", 700, 512 * MIB, {}),
        ("spill", 1100, 0, {}),
        ("spill", 1100, 0, {"spill": "16MiB"}),
        ("spill", 1100, 0, {"budget": "900MiB"}),
    ],
)
def test_the_job_fits_with_the_setting_that_is_advised(seed, name, total, neighbour, settings):
    job = scattered(seed, total * MIB)
    advice = advice_in(failure_of(job, neighbour, **settings))
    assert list(advice) == [name]
    assert failure_of(job, neighbour, **settings | advice) is None


def test_it_says_how_much_was_missing():
    message = failure_of(lambda device: DevicePtr.alloc("600MiB", device), budget="512MiB")
    assert "The request is 90.00 MiB short." in message


def test_a_job_that_has_waited_is_not_told_to_wait():
    job = scattered(0, 700 * MIB)
    assert "on_oom=wait_and_retry" in failure_of(job, 512 * MIB)
    message = failure_of(job, 512 * MIB, on_oom="wait_and_retry", oom_timeout="10ms")
    assert "wait_and_retry" not in message
    assert "oom_timeout" in message


def every_other(size, count, last):
    def job(device):
        _kept = [DevicePtr.alloc(size, device) for _ in range(count)][::2]
        DevicePtr.alloc(last, device)

    return job


@pytest.mark.parametrize(
    ("job", "helps"),
    [
        (every_other("4MiB", 200, "400MiB"), True),
        (every_other("1MiB", 800, "400MiB"), False),  # No page is smaller than these holes.
        (every_other("4MiB", 4, "1012MiB"), False),  # It would gain 8 MiB of 1 GiB.
    ],
)
def test_smaller_pages_are_advised_only_when_they_gain_much(job, helps):
    message = failure_of(job, page_size="8MiB")
    assert ("page_size=2MiB" in message) == helps
    assert not helps or failure_of(job, page_size="2MiB") is None


def test_plain_segments_are_not_told_to_spill():
    assert "spill" not in failure_of(scattered(0, 1100 * MIB), virtual_memory="off")
