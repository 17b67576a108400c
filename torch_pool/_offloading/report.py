"""What offloading has done, as figures and as its one warning."""

from __future__ import annotations

from dataclasses import dataclass

from torch_pool._core.sizes import format_size

# Checkpointing runs the forward pass twice, which adds about a third to a step.
_COST_OF_CHECKPOINTING = 0.25


@dataclass
class Report:
    """The sizes and times are those of the last step."""

    weights: int = 0
    state: int = 0
    activations: int = 0
    other: int = 0
    moved: int = 0
    spilled: int = 0
    lost_seconds: float = 0
    step_seconds: float = 0

    def as_stats(self) -> dict[str, int]:
        return {
            "offloaded_weight_bytes": self.weights,
            "offloaded_optimizer_bytes": self.state,
            "offloaded_activation_bytes": self.activations,
            "offload_step_bytes": self.moved,
            "offload_step_spilled_bytes": self.spilled,
            "offload_step_microseconds": round(self.lost_seconds * 1e6),
        }

    def warning(self, where: object) -> str:
        kinds = {
            "weights": self.weights,
            "optimizer state": self.state,
            "saved activations": self.activations,
            "other tensors": self.other,
        }
        parts = [f"{format_size(size)} of {kind}" for kind, size in kinds.items() if size]
        text = f"This job did not fit on {where}, so torch_pool used host memory"
        text += f" for {' and '.join(parts)}." if parts else "."
        if self.step_seconds:
            text += (
                f" Its last step took {self.step_seconds * 1000:,.0f} ms, moved"
                f" {format_size(self.moved)}, and waited {self.lost_seconds * 1000:,.0f} ms for it."
            )
        if self.spilled:
            text += (
                f" {format_size(self.spilled)} of new tensors spilled: kernels used them on the"
                " host, which is many times slower and is not counted as waiting."
                " torch_pool.explain_peak() tells which operator needs them, and what would help."
            )
        if self.activations and self.lost_seconds > _COST_OF_CHECKPOINTING * self.step_seconds:
            text += " Gradient checkpointing would probably be faster."
        return f"{text} torch_pool.summary() has the current figures."
