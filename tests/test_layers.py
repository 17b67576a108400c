"""The modules of the package, and the folders of csrc, depend on each other one way."""

import ast
import graphlib
import re

from support import ROOT

LAYERS = ["_errors", "_loader", "_core", "_control", "_by_hand", "_tracing"]
LAYERS += ["_explaining", "_peaks", "_debugging", "_pytorch", "_cli"]
NATIVE_LAYERS = ["base", "driver", "sim", "heap", "ledger", "order", "pages", "arena", "pinned"]
NATIVE_LAYERS += [
    "growth",
    "host",
    "pool",
    "uses",
    "debug",
    "offload",
    "share",
    "trace",
    "cooperation",
]
NATIVE_LAYERS += ["guard", "memory", "gate", "torch", "python"]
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


def test_a_native_folder_includes_only_those_before_it():
    assert {each.name for each in (ROOT / "csrc").iterdir() if each.is_dir()} == set(NATIVE_LAYERS)
    upward = [
        (str(path.relative_to(ROOT)), folder)
        for path in ROOT.glob("csrc/*/*")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
        if NATIVE_LAYERS.index(folder) > NATIVE_LAYERS.index(path.parent.name)
    ]
    assert upward == []


def test_only_the_top_native_folders_know_of_pytorch_and_python():
    foreign = re.compile(r"#include <(c10/|ATen/|torch/|pybind11/|Python\.h)")
    knowing = {
        path.parent.name for path in ROOT.glob("csrc/*/*") if foreign.search(path.read_text())
    }
    assert knowing == {"gate", "torch", "python"}
