"""Run ruff, mypy, clang-format and clang-tidy. It needs a CUDA build of PyTorch, but no GPU."""

import os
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
        units = join_layers(ROOT / "csrc", Path(scratch))
        units += [f for f in cpp if f.suffix == ".cpp" and not f.is_relative_to(ROOT / "csrc")]
        results += workers.map(tidy, units)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
