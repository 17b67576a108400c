"""Names for where an object was found, such as `trainer.history`."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch_pool._explaining.explanation import Kind

# Everything below so many attributes shares one name, or each link of a chain would have one.
_DEEPEST = 8


@dataclass(eq=False, slots=True)
class Place:
    """A variable, or an attribute of something that a variable reaches."""

    path: str
    scope: str = ""  # Such as " in train()".
    container: str = ""  # If it is one, such as "list". All that it reaches is then in this place.
    trap: Kind | None = None  # Such a place is one owner, whatever it keeps. `path` describes it.
    depth: int = 0
    # Whether what it reaches goes without a name of its own.
    is_closed: bool = field(init=False)
    # Thousands of objects may have one name, and then they share one place.
    _below: dict[str, Place] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.is_closed = bool(self.container or self.trap) or self.depth >= _DEEPEST

    @property
    def name(self) -> str:
        return self.path if self.trap else f"`{self.path}`{self.scope}"

    def attribute(self, name: str) -> Place:
        # Numbered layers share a name, so that what each of them keeps adds up.
        step = "[*]" if name.isdecimal() else f".{name}"
        if step not in self._below:
            self._below[step] = Place(self.path + step, self.scope, depth=self.depth + 1)
        return self._below[step]

    def as_container(self, kind: type) -> Place:
        name = "traceback" if issubclass(kind, BaseException) else kind.__name__
        if name not in self._below:
            self._below[name] = Place(self.path, self.scope, container=name, depth=self.depth)
        return self._below[name]

    def describe(self, tensors: int) -> str:
        if not self.container:
            return f"{tensors:,} tensors" if tensors > 1 and not self.trap else ""
        article = "an" if self.container[0].lower() in "aeio" else "a"
        count = f"{tensors:,} tensor{'s' * (tensors != 1)}"
        if self.container == "traceback":
            return f"an error whose traceback keeps {count}"
        return f"{article} {self.container} of {count}"
