"""Describes the names that the user docs show, as lines of `name: description`.

`python tests/interface.py > tests/data/interface.txt` records it.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import pickle
import re
import runpy
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

from support import ROOT

import torch_pool

# Only the package makes these, so the arguments of their constructors are private.
MADE_FOR_THE_USER = {
    "Allocation",
    "CudaStream",
    "DevicePtr",
    "MemoryGuard",
    "MemoryReservation",
    "Peak",
    "Registration",
    "TrackedScope",
}
# How the docs speak of special methods.
SHOWN_AS = {"__enter__": "with", "__exit__": "with", "__len__": "len", "__array__": "asarray"}
SETTING_VALUES = ["on", "off", "auto", "2MiB", "1%", "30s", "fail", "retry_after_free"]
SETTING_VALUES += ["wait_and_retry", "checkpoint_and_fail"]
VARIABLES = r"TORCH_POOL|TORCH_EXTENSIONS_DIR|XDG_CACHE_HOME|CXX|CUDA_HOME|CUDA_PATH|CONDA_PREFIX"
VARIABLES += r"|\w*RANK|SLURM_PROCID|\w*NCCL_[A-Z_]+"


def signature_of(function):
    """The parameters and their defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def class_members(name, kind):
    for base in kind.__mro__[1:-1]:
        if not issubclass(kind, enum.Enum) or base in (int, enum.Flag):
            yield f"{name} is a {base.__module__.split('.')[0]}.{base.__name__}", "yes"
    if issubclass(kind, enum.Enum):
        yield from ((f"{name}.{key}", str(each.value)) for key, each in kind.__members__.items())
        return
    if dataclasses.is_dataclass(kind):
        yield from ((f"{name}.{field.name}", "field") for field in dataclasses.fields(kind))
        return
    for key, member in vars(kind).items():
        if re.match("_[^_]", key) or (key == "__init__" and name in MADE_FOR_THE_USER):
            continue
        if isinstance(member, property):
            yield f"{name}.{key}", "property"
            if member.fset:
                yield f"{name}.{key} can be set", "yes"
        elif isinstance(member, types.FunctionType | classmethod | staticmethod):
            yield f"{name}.{key}", signature_of(getattr(kind, key))


def python_names():
    numba = types.SimpleNamespace(cuda=types.SimpleNamespace(HostOnlyCUDAMemoryManager=object))
    public = {name: getattr(torch_pool, name) for name in torch_pool.__all__}
    with mock.patch.dict(sys.modules, numba=numba):
        plugin = runpy.run_path(ROOT / "torch_pool/numba_plugin.py")
    public |= {f"numba_plugin.{name}": plugin[name] for name in plugin["__all__"]}
    for name, value in public.items():
        yield name, "class" if inspect.isclass(value) else signature_of(value)
        if inspect.isclass(value):
            yield from class_members(name, value)


def settings():
    try:
        torch_pool.SimulatedDevice("1GiB", unknown=1)
    except ValueError as error:
        names = re.search(r"The settings are (.*)\.", str(error))[1].split(", ")
    for name in names:
        # Any other word would be taken for the name of a file to write.
        for value in ["off"] if name == "trace" else SETTING_VALUES:
            with contextlib.suppress(ValueError):
                torch_pool.SimulatedDevice("1GiB", **{name: value})
                yield f"setting {name}={value}", "accepted"


def environment_variables():
    source = "".join(path.read_text() for path in (ROOT / "torch_pool").rglob("*.py"))
    for name in sorted(set(re.findall(f'"({VARIABLES})"', source))):
        yield f"variable {name}", "read"


def output_of(*arguments):
    """What `python -m torch_pool` prints."""
    with (
        mock.patch.object(sys, "argv", ["torch-pool", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("torch_pool", run_name="__main__")
    return output.getvalue()


def options_of(command, parser):
    positions = (action for action in parser._actions if not action.option_strings)
    yield command, f"needs [{', '.join(action.dest for action in positions)}]"
    for action in parser._actions:
        takes = "a switch" if action.nargs == 0 else "takes a value"
        takes += ", required" if action.required else ""
        yield from ((f"{command} {flag}", takes) for flag in action.option_strings)
        if isinstance(action.choices, dict):
            for name, subcommand in action.choices.items():
                yield from options_of(f"{command} {name}", subcommand)


def command_line():
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_args", **stop) as parse:
        output_of()
    yield from options_of("torch-pool", parse.call_args.args[0])


def keys_of(prefix, report):
    for key, value in report.items():
        yield f"{prefix}{key}", "key"
        if isinstance(value, dict):
            yield from keys_of(f"{prefix}{key}.", value)


def json_keys():
    """The report on a snapshot has every key that the report on a trace has, and more."""
    block = {"size": 512, "state": "active_allocated"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        path.write_bytes(pickle.dumps([{"address": 512, "total_size": 512, "blocks": [block]}]))
        yield from keys_of("replay --json ", json.loads(output_of("replay", path, "--json")))


def words_in_the_docs():
    """Those that are set as code, on the pages for users."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    others = ("design.md", "developing.md", "benchmarks.md")
    text = "\n".join(page.read_text() for page in pages if page.name not in others)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return set(re.findall(r"-*\w[\w-]*", code))


def word_for(name):
    """What the docs must show, such as `budget` for `MemoryGuard.budget can be set`."""
    name = re.sub(r"\.__init__$| can be set$|=.*", "", name)
    word = re.split(r"[ .]", name)[-1]
    return SHOWN_AS.get(word, word)


def describe():
    parts = (python_names, settings, environment_variables, command_line, json_keys)
    shown = words_in_the_docs()
    return {name: text for part in parts for name, text in part() if word_for(name) in shown}


if __name__ == "__main__":
    print(*(f"{name}: {description}" for name, description in describe().items()), sep="\n")
