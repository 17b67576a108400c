"""How close a device is to its limit, and telling listeners when that changes."""

from __future__ import annotations

import atexit
import enum
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_pool import _native


class Pressure(enum.IntEnum):
    """By the share of the limit that is free: above 30%, 10% and 5%, then some, then none."""

    NONE = 0
    LOW = 1
    MEDIUM = 2
    HIGH = 3
    CRITICAL = 4

    def __str__(self) -> str:
        return self.name.lower()


Listener = Callable[[Pressure], object]


class Listeners:
    """One device's listeners. A thread calls them, and ends when the last one is removed."""

    def __init__(self, core: _native.Guard) -> None:
        self._core = core
        self._lock = threading.RLock()
        self._listeners: dict[object, Listener] = {}
        self._thread: threading.Thread | None = None

    def add(self, listener: Listener) -> Callable[[], None]:
        """Returns the function that removes it."""
        key = object()
        with self._lock:
            self._listeners = self._listeners | {key: listener}
            if len(self._listeners) == 1:
                self._core.start_listening()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="torch_pool", daemon=True)
                self._thread.start()
                atexit.register(self._stop)
        return lambda: self._remove(key)

    def _remove(self, key: object) -> None:
        with self._lock:
            self._listeners = {k: each for k, each in self._listeners.items() if k is not key}
            if not self._listeners:
                self._core.stop_listening()

    def _run(self) -> None:
        while True:
            while (level := self._core.next_pressure()) is not None:
                for listener in self._listeners.values():
                    try:
                        listener(Pressure(level))
                    except Exception:
                        traceback.print_exc()
            with self._lock:
                if not self._listeners:
                    self._thread = None
                    atexit.unregister(self._stop)
                    return

    def _stop(self) -> None:
        """A thread must not be left inside native code when the interpreter ends."""
        thread = self._thread
        if thread is None or not thread.is_alive():  # As in a forked child.
            return
        with self._lock:
            self._listeners = {}
            self._core.stop_listening()
        thread.join(timeout=5)
