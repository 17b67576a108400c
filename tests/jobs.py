"""Real processes that share a device, each driven by pieces of code that a test sends it."""

import contextlib
import multiprocessing
import os
import signal
import textwrap
import time
import traceback
from unittest import mock

PATIENCE = 120

# PyTorch is imported once, by a process that never starts CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch_pool"])


class JobError(Exception):
    """The code raised. The message is the traceback."""


def _serve(connection, environment):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    names = {}
    with contextlib.suppress(EOFError):
        while code := connection.recv():
            try:
                exec(textwrap.dedent(code), names)
                connection.send((True, names.pop("result", None)))
            except BaseException:
                connection.send((False, traceback.format_exc()))


class Job:
    def __init__(self, environment):
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, environment))
        # Without this, a library that asks whether there is a GPU would start CUDA as it loads.
        with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
            self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, code):
        self._connection.send(code)

    def finish(self):
        """What the code left in `result`."""
        assert self._connection.poll(PATIENCE), "the job hangs"
        succeeded, result = self._connection.recv()
        if not succeeded:
            raise JobError(result)
        return result

    def run(self, code):
        self.start(code)
        return self.finish()

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self._process.is_alive():
            self.signal(signal.SIGKILL)
        self._process.join()


@contextlib.contextmanager
def jobs():
    """Yields a function that starts a job with some code run already. All are killed at the end."""
    started = []

    def start(code, **environment):
        folder = {"TORCH_POOL_TEST_FOLDER": os.environ["TORCH_POOL_TEST_FOLDER"]}
        started.append(Job(folder | environment))
        started[-1].run(code)
        return started[-1]

    try:
        yield start
    finally:
        for job in started:
            job.kill()


def at_once(all_jobs, code):
    for job in all_jobs:
        job.start(code)
    return [job.finish() for job in all_jobs]


def soon(condition):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result
