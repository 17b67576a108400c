"""A job keeps its memory beside a neighbour. It runs on a simulated device, so it needs no GPU.

On a real one, call `torch_pool.enable()`, leave out `device`, and use tensors.
"""

import threading

import torch_pool

device = torch_pool.SimulatedDevice("16GiB", budget="12GiB", on_oom="wait_and_retry")
guard = torch_pool.guard(device)
memory = torch_pool.MemoryManager(device)

with torch_pool.reserve("8GiB", device) as reservation:
    print(reservation)
    memory.d_free(memory.d_malloc("8GiB"))
    guard.empty_cache()
    try:
        device.neighbour_bytes = "10GiB"
    except torch_pool.OutOfMemoryError as error:
        print(f"the neighbour is refused ({error})")

    device.neighbour_bytes = "8GiB"
    memory.d_malloc("8GiB")
    print(f"the job still gets its 8 GiB; the pressure is {guard.pressure!s}")

    threading.Timer(0.5, setattr, (device, "neighbour_bytes", 0)).start()
    memory.d_malloc("2GiB")
    print("a request beyond the reservation waited until the neighbour left")
