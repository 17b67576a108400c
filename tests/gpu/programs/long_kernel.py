"""A kernel that spins until the host tells it to stop, as a receive or a persistent kernel does."""

import contextlib
import ctypes

import torch

# It ends when word 0 of `flags` is set. If `patience` nanoseconds pass first, it sets word 1.
PTX = b"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 flags, .param .u64 patience) {
  .reg .pred %p;
  .reg .u32 %word;
  .reg .u64 %flags, %now, %deadline;
  ld.param.u64 %flags, [flags];
  ld.param.u64 %deadline, [patience];
  mov.u64 %now, %globaltimer;
  add.u64 %deadline, %deadline, %now;
AGAIN:
  ld.volatile.u32 %word, [%flags];
  setp.ne.u32 %p, %word, 0;
  @%p bra DONE;
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %p, %now, %deadline;
  @%p bra AGAIN;
  mov.u32 %word, 1;
  st.volatile.u32 [%flags+4], %word;
DONE:
  ret;
}
"""


def call(name, *arguments):
    result = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert result == 0, f"{name} returned {result}"


class LongKernel:
    """Loading a kernel may wait for the device, so run each one once before `spinning`."""

    def __init__(self):
        torch.zeros(1, device="cuda")  # The driver's calls need a current context.
        module, self._function, self._address = (ctypes.c_void_p() for _ in range(3))
        call("cuModuleLoadData", ctypes.byref(module), PTX)
        call("cuModuleGetFunction", ctypes.byref(self._function), module, b"spin")
        call("cuMemAllocHost_v2", ctypes.byref(self._address), ctypes.c_size_t(8))
        self._flags = (ctypes.c_uint32 * 2).from_address(self._address.value)
        # Streams of one priority may share a hardware queue, and so wait for each other.
        self.stream = torch.cuda.Stream(priority=-1)

    @contextlib.contextmanager
    def spinning(self, patience):
        """Fails if the block waits for the kernel, which gives up after `patience` seconds."""
        self._flags[:] = [0, 0]
        values = [self._address, ctypes.c_uint64(int(patience * 1e9))]
        parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        stream, one_thread = ctypes.c_void_p(self.stream.cuda_stream), [1] * 6
        call("cuLaunchKernel", self._function, *one_thread, 0, stream, parameters, None)
        try:
            yield
        finally:
            self._flags[0] = 1
            self.stream.synchronize()
        assert self._flags[1] == 0, "the host waited for a kernel that was waiting for the host"
