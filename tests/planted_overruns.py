"""Writes outside a tensor, for any device. Each returns what its error has to say."""

import ctypes
import sys

import torch

import torch_pool


def _place(frame, lines_on):
    return f"{frame.f_code.co_filename}:{frame.f_lineno + lines_on} in {frame.f_code.co_name}"


def here():
    return _place(sys._getframe(1), 0)


def next_line():
    return _place(sys._getframe(1), 1)


def expected(size, offset, allocated, *more):
    return [f"of {size} bytes, at byte offset {offset}.", f"allocated at {allocated}", *more]


def error_of(plant, wait):
    """The message of the error that comes by the time that `wait` has returned."""
    parts = []
    try:
        for each in plant():
            parts = each
        wait()
    except torch_pool.MemoryBugError as error:
        return parts, str(error)
    return parts, "no error"


def check_ten_times(plant, wait):
    for _ in range(10):
        parts, message = error_of(plant, wait)
        assert parts, message
        assert all(part in message for part in parts), (plant, parts, message)
        wait()


def extension_function(where):
    import unseen_writes

    tensor, allocated = torch.zeros(1001, device=where), here()
    yield expected(4004, 4004, allocated, f"launched at {next_line()} (unseen_writes.write)")
    unseen_writes.write(offset=4004, tensor=tensor)
    tensor.add_(1)


def extension_method(where):
    import unseen_writes

    tensor, allocated = torch.empty(3 << 20, dtype=torch.uint8, device=where), here()
    yield expected(3 << 20, -1, allocated, f"launched at {next_line()} (unseen_writes.Writer.write")
    unseen_writes.Writer().write([tensor[5:]], -6)


def operator_for_every_device(where):
    __import__("unseen_writes")
    tensor, allocated = torch.ones(7, dtype=torch.int8, device=where) + 1, here()
    yield expected(7, 7, allocated, f"launched at {next_line()} (unseen_writes::write)")
    torch.ops.unseen_writes.write(tensor, 7)


def _too_long(tensor):
    """A view whose size nobody has checked, as compiled code makes them."""
    return torch._C._dynamo.guards._reinterpret_tensor(tensor, (len(tensor) + 1,), (1,), 0)


def own_operator(where):
    tensor, allocated = torch.zeros(128, device=where), here()
    yield expected(512, 512, allocated, f"last written at {next_line()} (aten::add_)")
    _too_long(tensor).add_(1.1)
    tensor.mul_(2)


class _BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        _too_long(result := gradient.clone()).zero_()
        return result


def backward_pass(where):
    tensor = torch.ones(9, device=where, requires_grad=True)
    yield ["of 36 bytes, at byte offset 36.", "in backward (aten::zero_)"]
    _BadBackward.apply(tensor).square().sum().backward()


def kept_pointer(where):
    tensor, allocated = torch.empty(10, device=where), here()
    address, taken = tensor.data_ptr(), here()
    tensor.zero_()
    yield expected(40, 44, allocated, f"kept since {taken}")
    if tensor.is_cpu:
        ctypes.memset(address + 44, 0, 4)
    else:
        fill = ctypes.CDLL("libcuda.so.1").cuMemsetD8_v2
        fill(ctypes.c_uint64(address + 44), 0, ctypes.c_size_t(4))


OVERRUNS = [extension_function, extension_method, operator_for_every_device]
OVERRUNS += [own_operator, backward_pass, kept_pointer]
