"""Letting the debugging allocators hear of the calls that PyTorch's dispatcher does not show."""

import ctypes
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch_pool._explaining.roots import namespace_of
from torch_pool._loader.extension import native

# What pybind11 makes of a method.
_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)
_Method = type(_as_method(len))


def watch_foreign_calls() -> None:
    _watch_extensions()
    _watch_operators()


def _watch_extensions() -> None:
    """The functions of PyTorch's C++ extensions, which are loaded already or will be."""
    execute = ExtensionFileLoader.exec_module

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        _wrap_extension(loader, module)

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    for module in list(sys.modules.values()):
        if isinstance(loader := namespace_of(module).get("__loader__"), ExtensionFileLoader):
            _wrap_extension(loader, module)


def _wrap_extension(loader: ExtensionFileLoader, module: ModuleType) -> None:
    if loader.name.partition(".")[0] in ("torch", "torch_pool"):
        return
    # A library finds the symbols of those that it needs, and only these can be given a tensor.
    if hasattr(ctypes.CDLL(loader.path), "THPVariableClass"):
        _wrap_members(module, module.__name__)


def _wrap_members(owner: ModuleType | type, path: str) -> None:
    for name, member in list(vars(owner).items()):
        if name.startswith("_pybind11") or (name.startswith("__") and name != "__call__"):
            continue
        if isinstance(member, BuiltinFunctionType):
            setattr(owner, name, _checked(member, f"{path}.{name}"))
        elif isinstance(member, _Method):
            setattr(owner, name, _as_method(_checked(getattr(owner, name), f"{path}.{name}")))
        elif isinstance(member, ModuleType | type) and _path_of(member) == f"{path}.{name}":
            _wrap_members(member, f"{path}.{name}")


def _path_of(member: ModuleType | type) -> str:
    if isinstance(member, ModuleType):
        return member.__name__
    return f"{member.__module__}.{member.__qualname__}"


def _checked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    wrapper = native().checked(function, name)
    wrapper.__module__ = function.__module__
    return wrapper


def _watch_operators() -> None:
    """An operator with one kernel for every device has run before it could come to the gate."""
    import torch

    def watching(find: Callable[..., Any]) -> Callable[..., Any]:
        def find_checked(name: str, *overload: str) -> Any:
            found = find(name, *overload)
            if not found or found[0] is None or name.startswith(("aten::", "prim::", "prims::")):
                return found
            return (_checked(found[0], name), *found[1:])

        return find_checked

    for finder in ("_jit_get_operation", "_get_operation_overload"):
        setattr(torch._C, finder, watching(getattr(torch._C, finder)))
