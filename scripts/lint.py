"""Run ruff, mypy, clang-format and clang-tidy. It needs a CUDA build of PyTorch, but no GPU."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from torch_pool._loader.compiler import find_cuda_headers, join_layers, script_folders  # noqa: E402

# Using-declarations, aliases of namespaces and C's headers.
CHECKED_ONLY_IN_A_MAIN_FILE = re.compile(
    r"using [\w:]+;|namespace \w+ =|<(assert|errno|limits|math|signal|std\w+|string|time)\.h>"
)


def passes(*command: object) -> bool:
    path = os.pathsep.join([*script_folders(), os.environ["PATH"]])
    result = subprocess.run(
        [str(part) for part in command],
        cwd=ROOT,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print("ok" if result.returncode == 0 else f"{result.stdout}\nFAILED", *command[:2], flush=True)
    return result.returncode == 0


def tidy(file: Path) -> bool:
    headers = [Path(torch.__file__).parent / "include", sysconfig.get_path("include")]
    headers += [Path(torch.__file__).parent / "include/torch/csrc/api/include"]
    flags = [f"-isystem{folder}" for folder in [*headers, *find_cuda_headers()]]
    flags += ["-std=c++20", "-Wall", "-Wextra", f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'tests/native'}"]
    flags += ["-DTORCH_POOL_WITH_CUDA", "-DTORCH_EXTENSION_NAME=_native"]
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}", "--header-filter=.*"]
    return passes("clang-tidy", file, *options, "--", *flags)


def joined(files: list[Path], unit: Path) -> Path:
    unit.write_text("".join(f'#include "{file}"\n' for file in files))
    return unit


def units_of(cpp: list[Path], scratch: Path) -> list[Path]:
    """Few and large units, joined as in tests/native/Makefile, because headers take the time."""
    layers = join_layers(ROOT / "csrc", scratch)
    apart = [each for each in layers if each.stem in ("driver", "python", "torch")]
    others = [f for f in cpp if f.suffix == ".cpp" and not f.is_relative_to(ROOT / "csrc")]
    cases = [
        file
        for file in others
        if file.match("tests/native/*/*")
        and file.parent.name != "driver"
        and not CHECKED_ONLY_IN_A_MAIN_FILE.search(file.read_text())
    ]
    return [
        joined([each for each in layers if each not in apart], scratch / "joined_layers.cpp"),
        joined(cases, scratch / "joined_cases.cpp"),
        *apart,
        *(file for file in others if file not in cases),
    ]


def main() -> int:
    folders = [ROOT / name for name in ("csrc", "tests", "benchmarks")]
    cpp = sorted(f for folder in folders for f in folder.rglob("*") if f.suffix in (".cpp", ".h"))
    results = [
        passes("ruff", "check"),
        passes("ruff", "format", "--check"),
        passes("clang-format", "--dry-run", "--Werror", *cpp),
        passes(sys.executable, "-mmypy"),
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as workers:
        results += workers.map(tidy, units_of(cpp, Path(scratch)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
