"""The host allocates while a kernel waits for it. The argument names what it allocates.

TORCH_POOL chooses the allocator.
"""

import random
import sys

import torch
from long_kernel import LongKernel

import torch_pool  # noqa: F401 - importing it acts on TORCH_POOL.

MIB = 1 << 20
kernel, sizes, survivors = LongKernel(), random.Random(0), []


def take(low, high, **options):
    return torch.empty(sizes.randint(low * MIB, high * MIB), dtype=torch.uint8, **options)


def step():
    """Small survivors split the free memory, and then one large tensor needs all of it."""
    pairs = [(take(16, 48, device="cuda"), take(2, 3, device="cuda")) for _ in range(4)]
    survivors[:] = [small for _, small in pairs]
    del pairs
    return take(128, 192, device="cuda")


def on_another_stream():
    step().fill_(0)[-1].item()
    with kernel.spinning(patience=60):
        for value in range(100):
            assert step().fill_(value)[-1].item() == value
            for _ in range(99):
                step()


def on_the_kernels_stream():
    with kernel.spinning(patience=60), torch.cuda.stream(kernel.stream):
        for _ in range(10_000):
            step()


def pinned():
    """Each request outgrows every idle segment, which tempts a pool to unpin those."""
    take(20, 20, pin_memory=True)
    with kernel.spinning(patience=10):
        for size in (1, 3, 30, 45, 70, 100, 150):
            take(size, size, pin_memory=True)


globals()[sys.argv[1]]()
print(torch.cuda.get_allocator_backend())
