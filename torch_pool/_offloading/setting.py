"""Gives each device whose `offload` setting is on its offloader."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_pool._core.devices import Device, resolve
from torch_pool._offloading.report import Report

if TYPE_CHECKING:
    from torch_pool._offloading.offloader import Offloader

_offloaders: dict[Device, Offloader] = {}


def prepare_offloading(device: Device) -> None:
    """Call before the setting is turned on. A simulated device has no tensors, and only spills."""
    import torch

    from torch_pool._offloading.offloader import Offloader

    if device not in _offloaders and not device.is_simulated:
        _offloaders[device] = Offloader(device, torch.device("cuda", device.ordinal))


def prepare_every_gpu() -> None:
    """As CUDA starts, or now if it has."""
    import torch

    def prepare() -> None:
        for index in range(torch.cuda.device_count()):
            prepare_offloading(resolve(index))
        follow_offload_setting()

    torch.cuda._lazy_call(prepare)


def follow_offload_setting() -> None:
    """Call after it has changed."""
    for offloader in _offloaders.values():
        offloader.follow_setting()


def offload_report(device: Device) -> Report:
    return _offloaders[device].report() if device in _offloaders else Report()
