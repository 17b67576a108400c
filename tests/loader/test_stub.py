"""torch_pool/_native.pyi says what the built module has."""

import ast
import inspect
import re

import pytest
import torch
from support import ROOT

import torch_pool
from torch_pool._loader.extension import native

pytestmark = pytest.mark.each_release

STUB = ast.parse((ROOT / "torch_pool/_native.pyi").read_text())
CLASSES = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef)}
BUILT = {name: value for name, value in vars(native()).items() if inspect.isclass(value)}


def is_compared(name):
    return not name.startswith("_") or name in ("__init__", "__len__")


def declared_in(*classes):
    """For each name, how many arguments each overload takes. A value has no overloads."""
    members = {}
    for node in (node for name in classes for node in CLASSES[name].body):
        if isinstance(node, ast.AnnAssign):
            members[node.target.id] = []
        elif isinstance(node, ast.FunctionDef):
            counts = members.setdefault(node.name, [])
            if "property" not in map(ast.unparse, node.decorator_list):
                arguments = [*node.args.posonlyargs, *node.args.args]
                counts.append(sum(argument.arg != "self" for argument in arguments))
    return {name: counts for name, counts in members.items() if is_compared(name)}


def built_in(owner):
    """The same, from the signatures that pybind11 writes into docstrings."""
    members = {}
    for name in filter(is_compared, vars(owner)):
        member = getattr(owner, name)
        text = member.__doc__ if inspect.isroutine(member) else ""
        signatures = re.findall(rf"^(?:\d+\. )?{name}\((?!\*args)(.*)\) ->", text, re.MULTILINE)
        members[name] = [len(re.findall(r"\b(?!self)\w+: ", each)) for each in signatures]
    if members.get("__init__") == [] or hasattr(owner, "__members__"):
        del members["__init__"]  # Python code cannot make one, or has no reason to.
    return members


def test_the_module():
    with_cuda = ["Module"] if torch.version.cuda else []
    assert declared_in("ModuleWithoutCuda", *with_cuda) == built_in(native())


@pytest.mark.parametrize("name", BUILT)
def test_each_class(name):
    assert declared_in(name) == built_in(BUILT[name])


def test_the_keys_of_dictionaries():
    guard = native().SimDriver(1 << 30).guard()
    with pytest.raises(torch_pool.OutOfMemoryError):
        native().MemoryManager(guard).allocate(2 << 30, 0)
    replayed = native().simulate(native().Trace("a 1 0\n"), 1 << 30, {}, 0, lambda _: None, True)
    assert declared_in("Account").keys() == guard.account().keys()
    assert declared_in("Shortage").keys() == guard.last_oom().keys()
    assert declared_in("Portrait").keys() == replayed.portrait.keys()
