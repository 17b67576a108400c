"""A CuPy kernel reads a DevicePtr and writes a tensor, all from one pool. Needs a GPU and CuPy."""

import cupy
import numpy
import torch

import torch_pool

torch_pool.enable()
cupy.cuda.set_allocator(torch_pool.cupy_allocator)

double = cupy.RawKernel(
    """
    extern "C" __global__ void twice(const float* source, float* target, int count) {
      const int at = blockIdx.x * blockDim.x + threadIdx.x;
      if (at < count) target[at] = 2 * source[at];
    }
    """,
    "twice",
)

source = torch_pool.DevicePtr.alloc(1000 * 4)
source.copy_linear_from_host(numpy.arange(1000, dtype=numpy.float32))
last_four = source.offset_bytes(996 * 4)
del source  # The other pointer keeps the buffer.

target = torch.empty(4, device="cuda")
double((1,), (32,), (cupy.asarray(last_four), cupy.from_dlpack(target), numpy.int32(4)))
print(last_four.as_tensor(torch.float32).tolist(), "doubled:", target.tolist())
