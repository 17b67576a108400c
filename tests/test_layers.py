"""The package's modules import each other one way."""

import ast
import graphlib

from support import ROOT

LAYERS = ["_errors", "_loader", "_core", "_offloading", "_control", "_by_hand", "_tracing"]
LAYERS += ["_explaining", "_pytorch", "_cli"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("torch_pool/**/*.py")
}


def imported_by(module):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                if whole != "torch_pool._native":  # A stub, for type checking only.
                    yield whole if whole in FILES else node.module


def layer_of(module):
    return next((at for at, name in enumerate(LAYERS) if f"torch_pool.{name}" in module), None)


def test_there_is_no_cycle():
    graph = {module: set(imported_by(module)) & FILES.keys() for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()


def test_a_package_imports_only_those_before_it():
    upward = [
        (module, other)
        for module in FILES
        for other in imported_by(module)
        if None not in (layer_of(module), layer_of(other)) and layer_of(other) > layer_of(module)
    ]
    assert upward == []
