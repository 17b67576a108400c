"""The variables that a search for tensors starts from, in the order in which they claim memory."""

import builtins
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torch_pool._explaining.places import Place

Root = tuple[object, Place]

_OURS = str(Path(__file__).parents[1]) + "/"
_STANDARD = (sysconfig.get_path("stdlib") + "/", "<frozen ", _OURS)
_LAST_ERROR = ("last_exc", "last_value", "last_traceback")


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (
        file.startswith(_STANDARD) or "/site-packages/" in file or "/dist-packages/" in file
    )


def notebook_shell() -> Any:
    """IPython's shell, or None if this is no notebook."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def namespace_of(module: object) -> dict[str, object]:
    """Unlike `vars`, it does not wake a module that loads lazily."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, object] = vars(ModuleType)["__dict__"].__get__(module)
    return namespace


def namespaces() -> list[dict[str, object]]:
    return [namespace_of(module) for module in list(sys.modules.values())]


def local_variables(frame: FrameType) -> dict[str, object]:
    code, variables = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # The code of a module or a cell. Its variables are global.
    copy = dict(variables)
    # Before Python 3.13, reading `f_locals` leaves a second reference to each value in the frame.
    # Drop those, unless the program or a debugger is using that dictionary too.
    if type(variables) is dict and sys.getrefcount(variables) <= 3 and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy


def _named(variables: Mapping[str, object], scope: str = "", prefix: str = "") -> Iterator[Root]:
    for name, value in list(variables.items()):
        if type(name) is str and not (name.startswith("__") and name.endswith("__")):
            yield value, Place(prefix + name, scope)


def _locals_of(frames: Iterable[FrameType]) -> Iterator[Root]:
    for frame in frames:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield from _named(local_variables(frame), f" in {frame.f_code.co_name}()")


class Roots:
    """`frames` are those of the running code, or of the error to explain, outermost first."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._frames = frames
        self._shell = notebook_shell()
        main = self._shell.user_ns if self._shell else namespace_of(sys.modules.get("__main__"))
        spaces = [main, *(frame.f_globals for frame in frames if is_users(frame))]
        self._globals = list({id(space): space for space in spaces}.values())
        self._results = self._cell_results(main) if self._shell else {}

    def boundaries(self) -> list[object]:
        """What must not be entered on the way from a variable, because it has a turn of its own."""
        notebook = (
            [self._shell, self._shell.displayhook, self._results["Out"]] if self._shell else []
        )
        return [*namespaces(), *self._globals, *self._frames, sys.modules, *notebook]

    def in_order(self) -> Iterator[list[Root]]:
        yield list(self._of_the_user())
        yield list(_locals_of(frame for frame in self._frames if not is_users(frame)))
        yield list(self._of_the_notebook())
        place = Place("the frames of the last traceback", trap="traceback")
        yield [(vars(sys).get(name), place) for name in _LAST_ERROR]
        yield list(self._of_modules())

    def _of_the_user(self) -> Iterator[Root]:
        for space in self._globals:
            yield from _named({k: v for k, v in list(space.items()) if k not in self._results})
        yield from _locals_of(filter(is_users, self._frames))

    def _of_the_notebook(self) -> Iterator[Root]:
        place = Place("the results of cells, in `Out` and `_`", trap="notebook")
        for name, value in self._results.items():
            yield (list(value.values()) if name == "Out" else value), place
        if self._shell:  # It keeps a second reference to each, which `%reset` overlooks.
            hidden = list(self._shell.user_ns_hidden.items())
            yield [value for name, value in hidden if name.startswith("_")], place
            latest = vars(self._shell.displayhook)
            yield [latest.get(name) for name in ("_", "__", "___")], place
        yield vars(builtins).get("_"), Place("_", ", the last result at the prompt")

    def _of_modules(self) -> Iterator[Root]:
        for space in namespaces():
            yield from _named(space, prefix=f"{space.get('__name__')}.")
        if self._shell:
            yield from _named(vars(self._shell), prefix="get_ipython().")

    def _cell_results(self, variables: Mapping[str, object]) -> dict[str, Any]:
        """The variables that IPython made, unless the user has given them other values since."""
        made = self._shell.user_ns_hidden
        results = {
            name: value
            for name, value in list(variables.items())
            if name.startswith("_") and name in made and made[name] is value
        }
        return results | {"Out": self._shell.history_manager.output_hist}
