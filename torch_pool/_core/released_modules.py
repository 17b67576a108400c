"""Keeps pickles loading that name a class by the module that it had in an earlier release."""

import importlib
import sys

_MOVED = {
    "_allocation": "_by_hand.allocation",
    "_context": "_by_hand.context",
    "_device_ptr": "_by_hand.device_ptr",
    "_devices": "_core.devices",
    "_enable": "_pytorch.enable",
    "_guard": "_control.guard",
    "_manager": "_by_hand.manager",
    "_memory_pool": "_by_hand.memory_pool",
    "_pausing": "_control.pausing",
    "_pressure": "_control.pressure",
    "_reservation": "_control.reservation",
    "_stats": "_control.stats",
    "_streams": "_by_hand.streams",
    "_tracking": "_control.tracking",
}


def keep_importable() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"torch_pool.{old}"] = importlib.import_module(f"torch_pool.{new}")
