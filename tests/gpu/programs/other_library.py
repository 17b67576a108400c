"""What a library does that calls CUDA by itself, without telling PyTorch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
from cuda.bindings import runtime


def checked(result):
    error, *values = result
    assert error == runtime.cudaError_t.cudaSuccess, error
    return values[0] if values else None


@contextlib.contextmanager
def temporary_stream():
    """A stream that finishes its work and is destroyed at the end of the block."""
    handle = checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
    yield torch.cuda.ExternalStream(int(handle))
    checked(runtime.cudaStreamSynchronize(handle))
    checked(runtime.cudaStreamDestroy(handle))


class Capture:
    """A graph that sets every byte of `target`. One thread must both begin and finish it."""

    def __init__(self, target, byte, mode="ThreadLocal"):
        mode = getattr(runtime.cudaStreamCaptureMode, f"cudaStreamCaptureMode{mode}")
        self._stream = checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        checked(runtime.cudaStreamBeginCapture(self._stream, mode))
        checked(runtime.cudaMemsetAsync(target.data_ptr(), byte, target.nbytes, self._stream))

    def finish_and_run(self):
        graph = checked(runtime.cudaStreamEndCapture(self._stream))
        executable = checked(runtime.cudaGraphInstantiate(graph, 0))
        checked(runtime.cudaGraphLaunch(executable, self._stream))
        checked(runtime.cudaStreamSynchronize(self._stream))
        checked(runtime.cudaGraphExecDestroy(executable))
        checked(runtime.cudaGraphDestroy(graph))
        checked(runtime.cudaStreamDestroy(self._stream))


@contextlib.contextmanager
def capture_on_another_thread(target, byte, mode="ThreadLocal"):
    """The capture is open throughout the block, and its graph has run afterwards."""
    with ThreadPoolExecutor(1) as thread:
        capture = thread.submit(Capture, target, byte, mode).result()
        yield
        thread.submit(capture.finish_and_run).result()
