"""What real jobs have around their steps: a loading thread, a logging one, and forked workers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class Loader:
    """Prepares the next batch on a thread of its own, and uploads it there when it is asked for."""

    def __init__(self):
        self._thread, self._values = ThreadPoolExecutor(1), itertools.count(1)
        self._stream = torch.cuda.Stream()
        self._next = self._thread.submit(self._prepare)
        self.take()

    def _prepare(self):
        value = next(self._values)
        return value, tuple(torch.full((1 << 16,), value, dtype=torch.int32) for _ in range(8))

    def _upload(self, parts):
        with torch.cuda.stream(self._stream):
            return torch.cat(parts).pin_memory().to("cuda", non_blocking=True)

    def take(self):
        value, parts = self._next.result()
        tensor = self._thread.submit(self._upload, parts).result()
        self._next = self._thread.submit(self._prepare)
        return tensor, value, self._stream


class Logger:
    """Reads the statistics all the time, and builds tuples as it goes."""

    def __init__(self):
        self._done = threading.Event()
        self._result = ThreadPoolExecutor(1).submit(self._log)

    def _log(self):
        while not self._done.wait(0.002):
            figures = tuple(read() for read in 4 * [torch.cuda.memory_allocated])
            assert min(figures) >= 0

    def stop(self):
        """Raises whatever ended the thread. Python cannot exit before this, even after an error."""
        self._done.set()
        self._result.result()


def read_with_forked_workers():
    batches = [torch.full((1000,), value, dtype=torch.int32) for value in range(4)]
    return torch.utils.data.DataLoader(
        batches, batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
