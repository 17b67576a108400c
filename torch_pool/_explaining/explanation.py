"""The answer that `explain()` gives, and how it prints."""

from __future__ import annotations

import html
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from torch_pool._core.sizes import format_size

Kind: TypeAlias = Literal[
    "parameters",
    "gradients",
    "optimizer",
    "copy",
    "variable",
    "graph",
    "activations",
    "temporary",
    "workspace",
    "shared",
    "cycle",
    "notebook",
    "traceback",
    "unreachable",
    "unattributed",
]

# The kinds that a job can often do without, and what to do about each.
_HINTS: dict[Kind, str] = {
    "copy": "If you need the copy only later, keep it on the CPU.",
    "variable": "Delete what you no longer need, or keep it on the CPU.",
    "graph": "Keep results with .detach() or .item(), and evaluate under torch.no_grad(). If a"
    " backward pass needs this graph, use a smaller batch or gradient checkpointing.",
    "shared": "They come free when each process that received them has dropped them, and this one"
    " needs memory or calls torch.cuda.ipc_collect().",
    "cycle": "Set each .grad to None after use, or call torch.autograd.grad() instead.",
    "notebook": "To forget them, run `%reset -f out` and `get_ipython().user_ns_hidden.clear()`.",
    "traceback": "Python keeps the last error for the debugger. Raise another, as with `1/0`.",
    "unreachable": "If they are garbage in a reference cycle, gc.collect() frees them.",
}
# Such an owner leads the answer if it has this share of the bytes, even if the model is larger.
WORTH_LEADING = 0.1
ROWS = 12


@dataclass(frozen=True, kw_only=True)
class Owner:
    """One row of an `Explanation`. docs/explain.md describes the kinds."""

    kind: Kind
    name: str
    bytes: int
    tensors: int
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}, {self.detail}" if self.detail else self.name


WORKSPACES = Owner(
    kind="workspace",
    name="the workspaces of cuBLAS",
    bytes=0,
    tensors=0,
    detail="one for each stream and thread that has multiplied matrices",
)
SHARED = Owner(kind="shared", name="tensors kept for other processes", bytes=0, tensors=0)
UNATTRIBUTED = Owner(
    kind="unattributed",
    name="not attributed: library workspaces, and tensors that only C++ code holds",
    bytes=0,
    tensors=0,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """The live bytes of one device by owner, largest first. `later - earlier` shows what grew."""

    device: str
    owners: tuple[Owner, ...]
    is_change: bool = False

    @property
    def live_bytes(self) -> int:
        return sum(owner.bytes for owner in self.owners)

    def __sub__(self, earlier: Explanation) -> Explanation:
        if not isinstance(earlier, Explanation):
            return NotImplemented
        if earlier.device != self.device:
            raise ValueError(f"one explanation is of {self.device}, and one of {earlier.device}")
        changes = {
            (each.kind, each.name): replace(each, bytes=-each.bytes, tensors=-each.tensors)
            for each in earlier.owners
        }
        for now in self.owners:
            less = changes.get((now.kind, now.name), replace(now, bytes=0, tensors=0))
            changes[now.kind, now.name] = replace(
                now, bytes=now.bytes + less.bytes, tensors=now.tensors + less.tensors
            )
        changed = sorted((c for c in changes.values() if c.bytes), key=lambda c: -c.bytes)
        return replace(self, owners=tuple(changed), is_change=True)

    def format(self, rows: int | None = ROWS) -> str:
        """The text that `print` shows, with at most so many owners. None shows all."""
        lines = self._table_lines(rows)
        return "\n".join([*self._opening(), *([""] if lines else []), *lines])

    def __repr__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        def row(size: str, count: str, owner: str) -> str:
            return (
                f"<tr><td>{size}</td><td>{count}</td>"
                f'<td style="text-align: left">{_as_html(owner)}</td></tr>'
            )

        opening = "<br>".join(map(_as_html, self._opening()))
        return f"<p>{opening}</p><table>{''.join(row(*r) for r in self._table(ROWS))}</table>"

    def _opening(self) -> list[str]:
        if not self.owners:
            return [f"Nothing {'changed' if self.is_change else 'is live'} on {self.device}."]
        lead = self._lead()
        total, own = self._size(self.live_bytes), self._size(lead.bytes)
        if self.is_change:
            line = f"{lead}: {own}, of a change of {total} on {self.device}."
        else:
            line = f"{lead}: {own} of the {total} live on {self.device}."
        has_hint = lead.kind in _HINTS and lead.bytes > 0
        return [line[0].upper() + line[1:], *([_HINTS[lead.kind]] if has_hint else [])]

    def _lead(self) -> Owner:
        if self.is_change:
            return self.owners[0] if self.owners[0].bytes > 0 else self.owners[-1]
        known = sum(each.bytes for each in self.owners if each.tensors)
        least = WORTH_LEADING * known
        suspects = (each for each in self.owners if each.kind in _HINTS and each.bytes >= least)
        return next(suspects, self.owners[0])

    def _table_lines(self, rows: int | None) -> list[str]:
        return [f"{size:>12} {count:>9}  {owner}" for size, count, owner in self._table(rows)]

    def _table(self, rows: int | None) -> list[tuple[str, str, str]]:
        owners = sorted(self.owners, key=lambda owner: -abs(owner.bytes))
        shown, rest = owners[:rows], [] if rows is None else owners[rows:]
        cells = [(each.bytes, each.tensors, str(each)) for each in shown]
        if rest:
            size, count = sum(each.bytes for each in rest), sum(each.tensors for each in rest)
            cells.append((size, count, f"{len(rest):,} more"))
        form = "+," if self.is_change else ","
        body = [(self._size(size), f"{n:{form}}" if n else "", text) for size, n, text in cells]
        return [("size", "tensors", "owner"), *body] if body else []

    def _size(self, size: int) -> str:
        return ("-+"[size >= 0] if self.is_change else "") + format_size(abs(size))


def _as_html(text: str) -> str:
    parts = html.escape(text).split("`")
    return "".join(f"<code>{part}</code>" if at % 2 else part for at, part in enumerate(parts))
