"""Build one wheel with a binary for each release of PyTorch, for the Python that runs this.

Usage: python make_wheel.py FOLDER RELEASE...

Each release gets an environment in FOLDER, which later runs use again. The wheel goes to `dist/`.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = "from torch_pool._loader.cache import cached_binary; print(cached_binary())"


def binary_for(release: str, folder: Path) -> str:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, symlinks=True, with_pip=True)
    needs = [f"torch=={release}", "setuptools>=71", "ninja", "numpy"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *needs], check=True)
    return subprocess.check_output([python, "-c", BUILD], cwd=ROOT, text=True).strip()


def main(folder: Path, releases: list[str]) -> None:
    binaries = [binary_for(release, folder.absolute() / release) for release in releases]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", ROOT / "dist", ROOT],
        env=os.environ | {"TORCH_POOL_BINARIES": os.pathsep.join(binaries)},
        check=True,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
