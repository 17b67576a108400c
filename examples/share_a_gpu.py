"""Four jobs that each need 7 GiB run in 10.5. Then two models alternate where only one fits.

It runs on a simulated device, so it needs no GPU. On a real one, set TORCH_POOL=cooperate=on, leave
out `device`, and use tensors. Run `torch-pool top` in another terminal to watch.
"""

import multiprocessing
import time
from collections.abc import Callable

import torch_pool


def train(name: str) -> None:
    """Nothing here knows of the other jobs."""
    device = torch_pool.SimulatedDevice("10.5GiB", cooperate=True)
    for _ in range(5):
        activations = [torch_pool.DevicePtr.alloc("1GiB", device) for _ in range(7)]
        time.sleep(0.02)
        activations.clear()
    print(f"{name} finished", flush=True)


def serve(name: str) -> None:
    device = torch_pool.SimulatedDevice("1GiB", cooperate=True)
    with torch_pool.turn(device):
        weights = torch_pool.DevicePtr.alloc("600MiB", device)
        weights.copy_linear_from_host(name.encode())
    for _ in range(2):
        time.sleep(0.1)  # Meanwhile, the other model may have these weights moved to the host.
        with torch_pool.turn(device):
            found = bytearray(len(name))
            weights.copy_linear_to_host(found)
            print(f"{found.decode()} has its turn", flush=True)


def at_once(job: Callable[[str], None], names: list[str]) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with context.Pool(len(names)) as processes:
        processes.map(job, names, chunksize=1)


if __name__ == "__main__":
    at_once(train, [f"job {number}" for number in range(4)])
    at_once(serve, ["the language model", "the image model"])
