import pytest
from eviction_cases import TENSORS
from jobs import jobs

from torch_pool._loader.extension import native

# Sizes are in MiB, of a device of 256. Every block is marked, and checked as it is freed.
TENANT = """
import os, random, threading, time, warnings
import torch_pool

warnings.simplefilter("error")
device = torch_pool.SimulatedDevice("256MiB", cooperate=True, **{settings!r})
blocks = []

def rise(size):
    for _ in range(size // 8):
        block, mark = torch_pool.DevicePtr.alloc("8MiB", device), os.urandom(16)
        block.copy_linear_from_host(mark)
        blocks.append((block, mark))

def fall(size):
    for _ in range(size // 8):
        (block, mark), found = blocks.pop(), bytearray(16)
        block.copy_linear_to_host(found)
        assert found == mark

def step(size):
    rise(size)
    fall(size)

def turn():
    return torch_pool.turn(device)

def on_device():
    return torch_pool.stats(device).held_bytes >> 20
"""


@pytest.fixture
def tenant(shared_folder):
    """Starts a process that cooperates on the simulated device, and runs `code` in it."""
    native()  # Compile once, here.
    with jobs() as start_job:

        def start(code="step(8)", environment=None, **settings):
            job = start_job(TENANT.format(settings=settings), **environment or {})
            job.run(code)
            return job

        yield start


@pytest.fixture
def servers(tenant, cpu_allocator):
    """The same with PyTorch's own tensors, as in eviction_cases.py."""
    code = f"""
import torch
from cpu_tensors import cpu_tensors_on
(routing := cpu_tensors_on(device, {cpu_allocator!r})).__enter__()
where, UNIT = "cpu", 8 << 20
{TENSORS}"""
    return lambda count: [tenant(code) for _ in range(count)]
