"""The cache of binaries, for each combination of sources, Python and PyTorch.

Machines may share it, on a file system whose locks do not reach from one to another. So each build
has a folder and a binary of its own, and nothing that another may be using is replaced or deleted.
"""

import contextlib
import fcntl
import functools
import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
COMPILER = PACKAGE / "_loader" / "compiler.py"
SUPPORTED_TORCH = ((2, 11), (2, 14))
# No build takes so many seconds, even by the clock of another machine.
_ABANDONED_AFTER = 24 * 3600
# Ninja starts a line so when it has finished a step.
_STEP = re.compile(r"\[(\d+)/(\d+)\] ")

# Hears how many of a build's steps are done, and how many there are.
Show = Callable[[int, int], None]


def source_folder() -> Path:
    """An installed package carries its sources. A checkout has them beside it."""
    return PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"


def cache_folder() -> Path:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root)).absolute() / "torch_pool"


def unsupported_torch() -> str | None:
    """Why the installed PyTorch will not do, or None."""
    import torch

    oldest, newest = SUPPORTED_TORCH
    if oldest <= tuple(int(part) for part in torch.__version__.split(".")[:2]) <= newest:
        return None
    return (
        f"this release of torch_pool supports PyTorch {oldest[0]}.{oldest[1]} to"
        f" {newest[0]}.{newest[1]}, not {torch.__version__}; install one of those"
    )


@functools.cache
def binary_prefix() -> str:
    """How the name of each binary starts that matches this process."""
    import torch

    build = (torch.__version__, torch.version.cuda, torch.version.git_version)
    digest = hashlib.sha256(repr((build, sysconfig.get_config_var("EXT_SUFFIX"))).encode())
    sources = sorted(path for path in source_folder().rglob("*") if path.suffix in (".h", ".cpp"))
    for path in [*sources, COMPILER]:
        digest.update(path.name.encode() + path.read_bytes())
    return f"native-{torch.__version__}-{digest.hexdigest()[:16]}"


def existing_binary(works: Callable[[Path], bool] = Path.exists) -> Path | None:
    """One that `works`: from the cache, or else the one that came with the package."""
    for folder in (cache_folder(), PACKAGE):
        for path in sorted(glob.glob(glob.escape(str(folder / binary_prefix())) + "*.so")):
            if works(Path(path)):
                return Path(path)
    return None


def cached_binary(
    works: Callable[[Path], bool] = Path.exists, show: Show = lambda done, total: None
) -> Path:
    """Build into the cache, unless another process has meanwhile built one that `works`."""
    if reason := unsupported_torch():
        raise RuntimeError(reason)
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{binary_prefix()}.lock").open("a") as lock:
            # The lock only saves work, so a file system without locks will do. The kernel drops it
            # when its holder dies, so a killed build blocks nobody.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            return existing_binary(works) or _build_in(folder, show)
    except OSError as error:
        raise RuntimeError(
            f"torch_pool cannot build in {folder}: {error}."
            " Set TORCH_EXTENSIONS_DIR to a folder that you can write to."
        ) from error


def _build_in(folder: Path, show: Show) -> Path:
    for build in folder.glob("native-*.build-*"):
        with contextlib.suppress(OSError):  # It may have ended just now, or be another user's.
            if time.time() - build.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(build)
    binary = folder / f"{binary_prefix()}-{uuid.uuid4().hex[:8]}.so"
    _compile_to(binary, show)
    return binary


def _compile_to(binary: Path, show: Show) -> None:
    """Compile in a private folder. The binary appears whole or not at all."""
    print(f"torch_pool: compiling {binary.name}; this happens once", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix=f"{binary.stem}.build-", dir=binary.parent) as folder:
        # A process of its own, because this one may be in the middle of `import torch`.
        with subprocess.Popen(
            [sys.executable, str(COMPILER), str(source_folder()), folder],
            env=os.environ | {"TORCH_POOL": "", "PYTHONPATH": os.pathsep.join(_import_path())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child:
            output = ""
            for line in child.stdout or ():
                if step := _STEP.match(line):
                    show(int(step[1]), int(step[2]))
                else:
                    output += line
        if child.returncode != 0:
            raise RuntimeError(f"torch_pool could not be compiled:\n{output[-6000:]}")
        built = Path(folder, "_native.so")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(binary)


def _import_path() -> list[str]:
    """Where the child must look to find the same PyTorch as this process."""
    import torch

    found_in = str(Path(torch.__file__).parent.parent)
    given = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    is_standard = found_in in (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    return given if is_standard else [*given, found_in]
