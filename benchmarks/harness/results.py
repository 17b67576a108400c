"""The results of a comparison: a line for each as it arrives, and tables at the end."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness.allocators import CACHING, POOL
from benchmarks.harness.tables import Table, Tables, tabulate
from benchmarks.harness.trial import Outcome, Totals
from benchmarks.programs.program import Program
from torch_pool._core.sizes import format_size


@dataclass(frozen=True)
class Result:
    own: Outcome
    stock: Outcome  # The caching allocator's, on the same steps and with no cap.
    cap: float | None = None  # In times live.

    def over_stock(self) -> float | str:
        if isinstance(self.own, str):
            return self.own
        if isinstance(self.stock, str):
            return "no baseline"
        return self.own.step_seconds / self.stock.step_seconds

    def __str__(self) -> str:
        own, ratio = self.own, self.over_stock()
        if isinstance(own, str):
            return own
        return (
            f"{1000 * own.step_seconds:8.2f} ms x{own.steps:<4}"
            f" {ratio if isinstance(ratio, str) else f'{ratio:.3f} of stock'},"
            f" held {own.held / own.live:.3f} of {format_size(own.live)},"
            f" {own.driver_calls / own.steps:,.1f} calls"
        )


def _row_of(program: Program) -> str:
    return f"{program.name} (held out)" if program.is_held_out else program.name


class Results:
    def __init__(self, conditions: Callable[[int, int], str]) -> None:
        """`conditions` names the machine, and the fewest and the most rounds of a program."""
        self._conditions = conditions
        self._rows: dict[str, dict[str, list[Result]]] = {}

    def add(self, program: Program, allocator: str, result: Result) -> None:
        self._rows.setdefault(_row_of(program), {}).setdefault(allocator, []).append(result)
        cap = "" if result.cap is None else f" cap {result.cap}"
        print(f"{program.name:<21} {allocator + cap:<28} {result}", flush=True)

    def is_unclear(self, program: Program, target: float) -> bool:
        """Whether torch_pool's time over stock is within two standard errors of `target`."""
        rounds = [result.over_stock() for result in self._rows[_row_of(program)].get(POOL, [])]
        ratios = [ratio for ratio in rounds if isinstance(ratio, float)]
        if not ratios or len(ratios) < len(rounds):
            return False  # No later round changes a cell that shows a failure.
        if len(ratios) == 1:
            return True
        error = statistics.stdev(ratios) / math.sqrt(len(ratios))
        return abs(statistics.median(ratios) - target) < 2 * error

    def tables(self, key: str, condition: str = "") -> Tables:
        """Four tables, whose keys begin with `key` and whose titles end with `condition`."""
        rounds = [len(runs[CACHING]) for runs in self._rows.values()]
        for name, table in self._tables(key, condition) if rounds else ():
            table.machine = self._conditions(min(rounds), max(rounds))
            yield name, table

    def _tables(self, key: str, condition: str) -> Tables:
        title = f"Milliseconds a step{condition}"
        yield f"{key}_ms", self.table(title, lambda run: 1000 * run.step_seconds, 2)
        # With no cap, the caching allocator would be compared with itself.
        rivals = {
            row: {name: own for name, own in runs.items() if name != CACHING or own[0].cap}
            for row, runs in self._rows.items()
        }
        title = f"Step time{condition}, over the caching allocator's with no cap"
        yield (
            f"{key}_time",
            tabulate(title, rivals, Result.over_stock, 3, "worst", "geometric mean"),
        )
        title = f"Peak held over peak live{condition}"
        yield f"{key}_held", self.table(title, lambda run: run.held / run.live, 3, "worst", "mean")
        title = f"Driver calls a step{condition}"
        yield f"{key}_calls", self.table(title, lambda run: run.driver_calls / run.steps, 1)

    def table(
        self, title: str, figure: Callable[[Totals], float], digits: int, *summaries: str
    ) -> Table:
        def value(result: Result) -> float | str:
            return result.own if isinstance(result.own, str) else figure(result.own)

        return tabulate(title, self._rows, value, digits, *summaries)
