"""Another library captures graphs while PyTorch allocates. The argument names the library.

TORCH_POOL chooses the allocator.
"""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_pool  # noqa: F401 - importing it acts on TORCH_POOL.

MIB = 1 << 20
sizes = random.Random(0)
side = torch.cuda.Stream()


def batch():
    """Scatters the pool and then asks for a large block, on two streams, with new sizes."""
    for stream in (torch.cuda.default_stream(), side):
        with torch.cuda.stream(stream):
            pieces = [torch.ones(sizes.randint(4, 12) * MIB, device="cuda") for _ in range(8)][::2]
            large = torch.full((sizes.randint(30, 90) * MIB,), 2.0, device="cuda")
            assert [each.min().item() for each in (*pieces, large)] == [1, 1, 1, 1, 2]
            del pieces, large


def beside_batches(work):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        while not result.done():
            batch()
        result.result()


def with_the_runtime():
    from other_library import Capture, capture_on_another_thread

    target = torch.zeros(MIB, dtype=torch.uint8, device="cuda")
    for byte, mode in enumerate(["ThreadLocal", "Relaxed", "this thread"], start=1):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if mode == "this thread":
            capture = Capture(target, byte, "Relaxed")
            batch(), batch()
            capture.finish_and_run()
        else:
            with capture_on_another_thread(target, byte, mode):
                batch(), batch()
        assert target.eq(byte).all()


def with_cupy():
    import cupy

    def count_in_graphs():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            counter = cupy.zeros(1024, cupy.int32)
            counter += 1  # Compiles the kernel, which a capture could not.
            for _ in range(100):
                stream.begin_capture()
                counter += 1
                time.sleep(0.005)  # Keeps the capture open while the other thread allocates.
                graph = stream.end_capture()
                graph.launch(stream)
                stream.synchronize()
            assert (counter.get(stream) == 101).all()

    beside_batches(count_in_graphs)


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # XLA then calls cuBLAS, and captures those calls again whenever their buffers are new.
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
    import jax
    import numpy

    assert jax.default_backend() == "gpu"

    @jax.jit
    def chain(matrix, identity):
        for _ in range(24):
            matrix = matrix @ identity + 1
        return matrix

    def multiply():
        identity, kept = jax.device_put(numpy.eye(256, dtype="float32")), []
        for value in range(300):
            matrix = jax.device_put(numpy.full((256, 256), value, "float32"))
            kept.append((matrix, chain(matrix, identity)))
            assert (numpy.asarray(kept[-1][1]) == value + 24).all()

    beside_batches(multiply)


batch()
globals()[f"with_{sys.argv[1]}"]()
print(torch.cuda.get_allocator_backend())
