"""Works on the default stream of a context that is not the primary one: `green` or `own`."""

import ctypes
import sys

import torch
from long_kernel import call

import torch_pool

WORDS = 16 << 20
A_WHILE = 400_000_000


def pinned_buffer_outlives_its_copy():
    source, copy = torch.ones(WORDS).pin_memory(), torch.zeros(WORDS, device="cuda")
    torch.cuda._sleep(A_WHILE)
    copy.copy_(source, non_blocking=True)
    del source
    torch.empty(WORDS, pin_memory=True).fill_(2)
    assert copy.max() == 1


def queue_a_read_of_a_freed_tensor():
    source, copy = torch.ones(WORDS, device="cuda"), torch.zeros(WORDS, device="cuda")
    torch.cuda._sleep(A_WHILE)
    return copy.copy_(source)


def other_streams_keep_away_from_memory_in_use():
    side = torch.cuda.Stream()
    copy = queue_a_read_of_a_freed_tensor()
    with torch.cuda.stream(side):
        _others = [torch.full((WORDS,), 2.0, device="cuda") for _ in range(4)]
    assert copy.max() == 1


def memory_is_not_released_under_a_kernel():
    copy = queue_a_read_of_a_freed_tensor()
    torch.cuda.empty_cache()
    assert copy.min() == 1


def copies_by_hand_follow_the_default_stream():
    tensor = torch.zeros(WORDS, device="cuda")
    torch.cuda._sleep(A_WHILE)
    tensor.fill_(1)
    seen = bytearray(tensor.nbytes)
    torch_pool.DevicePtr.from_tensor(tensor).copy_linear_to_host(seen, stream=0)
    assert any(seen[:4])


torch_pool.enable(slack=0)
if sys.argv[1] == "green":
    torch.zeros(1, device="cuda"), torch.cuda.Stream(), torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
else:
    torch.cuda.init()
    call("cuCtxCreate_v2", ctypes.byref(ctypes.c_void_p()), 0, 0)
# Each runs twice, because loading a kernel for the first time may wait for the device.
for check in 2 * [
    pinned_buffer_outlives_its_copy,
    other_streams_keep_away_from_memory_in_use,
    memory_is_not_released_under_a_kernel,
    copies_by_hand_follow_the_default_stream,
]:
    check()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
