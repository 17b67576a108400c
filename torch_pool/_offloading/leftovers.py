"""Activations that were released while the job still held them. Each goes once the job lets go."""

from __future__ import annotations

import threading
import weakref

from torch_pool._offloading.activation import Activation
from torch_pool._offloading.bus import Bus
from torch_pool._offloading.saved import nodes_of
from torch_pool._offloading.shield import unseen


class Leftovers:
    def __init__(self, bus: Bus, lock: threading.RLock) -> None:
        self._bus, self._lock = bus, lock
        self._held: list[weakref.ref[Activation]] = []

    def release(self, activation: Activation) -> bool:
        """False if it is gone already, or has no copy."""
        if not activation.release():
            return False
        if not activation.settle():
            self._held.append(weakref.ref(activation))
        self._bus.spare()
        return True

    def settle(self) -> bool:
        """Returns whether any has gone."""
        if not self._held or self._bus.is_capturing():
            return False
        alive = [activation for each in self._held if (activation := each()) is not None]
        self._held = [weakref.ref(each) for each in alive if not each.settle()]
        self._bus.spare()
        return len(self._held) < len(alive)

    def settle_before_backward(self, output: object) -> None:
        """A job often drops most of a model's output just before the backward pass."""
        for node in nodes_of(output) if self._held else []:
            node.register_prehook(self._before_node)

    def _before_node(self, gradients: object) -> None:
        with self._lock:
            unseen(self.settle)
