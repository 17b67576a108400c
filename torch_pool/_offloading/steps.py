"""Divides a job into steps, and plans each from the ones before."""

from __future__ import annotations

import threading
import time
from collections import deque

import torch

from torch_pool._offloading.activations import Activations
from torch_pool._offloading.balance import Balance
from torch_pool._offloading.bus import Bus
from torch_pool._offloading.models import Model, Models
from torch_pool._offloading.optimizers import Optimizers
from torch_pool._offloading.placement import Placement
from torch_pool._offloading.report import Report
from torch_pool._offloading.stepping import Stepper
from torch_pool._offloading.streaming import Streamer

# With more passes than this in a step, optimizer state crosses the bus less often than activations.
_FEW_PASSES = 2
# So many more calls of models than a step had mean that the job has stopped training.
_EXTRA_CALLS = 16
# Shares of the room: the least to shed at once, and what counts as having brought memory back.
_LEAST_SHED = 1 / 64
_A_RETURN = 1 / 32
# Memory that has to leave again within so many steps of its return came back too early.
_RELAPSE = 32


class Steps:
    """In training, a step ends when an optimizer steps. Otherwise it is one call of a model."""

    def __init__(self, bus: Bus, lock: threading.RLock) -> None:
        self._bus = bus
        self.models, self.optimizers = Models(bus), Optimizers(bus)
        self.activations, self.streamer = Activations(bus, lock), Streamer(bus, lock)
        self.stepper = Stepper(bus)
        self.placement = Placement(
            bus, self.models, self.optimizers, lambda: self.streamer.busy | self.stepper.busy
        )
        self.number = 0  # Zero until a step has begun that the hooks saw from its start.
        self.fitting = 0  # The latest steps in a row that needed no host memory.
        self._report = Report()
        self._began = (0, time.perf_counter())  # By the models' time, and by the clock.
        self._passes = self._last_calls = self._copies = 0
        self._spilled = 0  # In all, when the step began. The job may reset that count.
        self._swapping = 0.0  # Seconds, in the last step.
        self._returned_in: int | None = None
        self._rises: deque[int] = deque(maxlen=2)
        self._running: Model | None = None

    def before_call(self, model: Model) -> None:
        is_learning = torch.is_grad_enabled()
        calls = self.models.time - self._began[0]
        if self.placement.training_since and calls > 2 * self._last_calls + _EXTRA_CALLS:
            self.placement.training_since = None
        self.models.note_call(model)
        is_new_pass = not self.activations.is_going_forward
        if is_new_pass and self.placement.training_since is None:
            self._plan_call(model, is_learning)
        if is_new_pass and is_learning:
            self._passes += 1
            self.activations.end()
            self.activations.begin(model.last_pass, model.keep_pass)

    def _plan_call(self, model: Model, is_learning: bool) -> None:
        pool = self._bus.pool
        self.activations.end()
        if self._running is not None:
            self._running.rise = pool.take_rise()
            self._rises.append(self._running.rise)
        _, demoted = self._close()
        self._running = None if is_learning else model
        pool.take_rise()
        if not is_learning:
            demoted = pool.need() + max(model.rise, *self._rises, 0) - pool.measure_room()
            # Idle models stay where they are until they are called.
            if demoted <= pool.host_bytes() and not self.placement.has_host_bytes(model):
                return
        self.placement.arrange(self._unless_only_for_copies(demoted))

    def after_optimizer(self, optimizer: torch.optim.Optimizer, is_separable: bool) -> None:
        self.activations.end()
        has_come_round = self.optimizers.note_step(optimizer, self.number)
        was_training = self.placement.training_since is not None
        # Of several optimizers, the first to come round again ends the step.
        if was_training and not has_come_round:
            return
        pool, passes, before = self._bus.pool, self._passes, self._bus.pool.host_bytes()
        self._last_calls, self._running = self.models.time - self._began[0], None
        self.placement.training_since = (self.number, self._began[0] - (not was_training))
        in_all, demoted = self._close()
        self.optimizers.note_step(optimizer, self.number)
        room = pool.measure_room()
        demoted = self._to_demote(in_all, demoted, room, passes, is_separable)
        self.placement.arrange(self._unless_only_for_copies(demoted))
        if before - pool.host_bytes() > _A_RETURN * room:
            self._returned_in = self.number

    def _to_demote(
        self, in_all: int, least: int, room: int, passes: int, is_separable: bool
    ) -> int:
        """Activations make up the rest of `in_all`."""
        idle, state = self.placement.cold_sizes() if in_all > least else (0, 0)
        size = max(least, min(in_all, idle + (state if passes > _FEW_PASSES else 0)))
        left = max(0, idle + state - size) if is_separable else 0
        return size + self.activations.balance.trade(max(0, in_all - size), left, room)

    def _unless_only_for_copies(self, size: int) -> int:
        """Copies of layers count as need, but there would be none if nothing were on the host."""
        return size if size > self._copies else 0

    def _close(self) -> tuple[int, int]:
        """Returns what has to be off the device in the next step, and how much of that demoted."""
        bus, now = self._bus, time.perf_counter()
        spilled = bus.pool.bytes_spilled()
        fits = not self.activations.sent and not bus.pool.host_bytes()
        self.fitting = self.fitting + 1 if fits else 0
        self._report = Report(
            activations=self.activations.sent,
            moved=bus.moved,
            spilled=max(0, spilled - self._spilled),
            step_seconds=now - self._began[1] if self.number else 0,
        )
        self._spilled = spilled
        self._copies, self._swapping = self.streamer.most, self.placement.seconds
        bus.stopwatch.close_step()
        self.activations.close_step()
        self.streamer.close_step()
        if self.number == 0:
            bus.pool.start_again()
            self.activations.balance = Balance()
        self.number += 1
        self._began, self._passes = (self.models.time, now), 0
        bus.moved, self.placement.seconds = 0, 0
        return bus.pool.close_step()

    def shed(self, requested: int) -> bool:
        """Make room for a request that has failed, the cheapest way first."""
        pool, placement, activations = self._bus.pool, self.placement, self.activations
        if activations.leftovers.settle():
            return True
        size = max(pool.note_shortage(requested), int(_LEAST_SHED * pool.measure_room()))
        cold = placement.cold()
        moved = placement.demote(cold.idle, size)
        if not moved and activations.shed(size):
            return True
        moved = moved or placement.demote([*cold.state, *cold.running], size)
        activations.note_demoted(moved)
        if moved and self._returned_in is not None:
            if self.number < self._returned_in + _RELAPSE:
                pool.note_relapse()
            self._returned_in = None
        return moved > 0 or activations.shed(size, late_too=True)

    def report(self) -> Report:
        bus, report = self._bus, self._report
        weights = [each for model in self.models.ranked() for each in model.storages(bus)]
        report.weights = sum(bus.on_host(list({each._cdata: each for each in weights}.values())))
        report.state = sum(bus.on_host(self.optimizers.state_of(self.optimizers.stepped_since())))
        report.lost_seconds = self._swapping + (
            0 if bus.is_capturing() else bus.stopwatch.seconds()
        )
        if self.number == 0:  # The job may have no steps that the hooks can see.
            report.spilled = max(0, bus.pool.bytes_spilled() - self._spilled)
        report.other = max(0, bus.pool.host_bytes() - report.weights - report.state)
        return report
