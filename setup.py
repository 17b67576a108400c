"""Ships the C++ sources and, where the build can see a supported PyTorch, a binary for it.

pip's isolated build cannot see the PyTorch that will run the package, so it ships sources alone
and they compile on first use. `pip install --no-build-isolation .` compiles at once, and
`make wheel` names the binaries to ship in TORCH_POOL_BINARIES.
"""

import importlib.util
import os
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
BUILD = runpy.run_path(str(ROOT / "torch_pool" / "_loader" / "cache.py"))
BINARIES = [each for each in os.environ.get("TORCH_POOL_BINARIES", "").split(os.pathsep) if each]
PRECOMPILE = importlib.util.find_spec("torch") is not None and not BUILD["unsupported_torch"]()


class BuildWithSources(build_py):  # type: ignore[misc]
    def run(self) -> None:
        package = Path(self.build_lib, "torch_pool").resolve()
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if self.editable_mode:
            return
        shutil.copytree(ROOT / "csrc", package / "csrc")
        for binary in BINARIES or ([BUILD["cached_binary"]()] if PRECOMPILE else []):
            shutil.copy(binary, package)


class MaybeBinary(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return PRECOMPILE or bool(BINARIES)


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
