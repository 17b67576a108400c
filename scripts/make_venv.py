"""Make an environment that sees what is installed already, and add only what that lacks.

Usage: python make_venv.py FOLDER REQUIREMENT...

Nothing is downloaded when every requirement is met, so it works offline.
"""

import importlib.util
import site
import subprocess
import sys
import venv
from pathlib import Path


def main(folder: Path, requirements: list[str]) -> int:
    python = folder / "bin" / "python"
    made_by = folder / "made-by"
    if not made_by.exists() or made_by.read_text() != sys.executable:
        has_pip = importlib.util.find_spec("pip") is not None
        venv.create(folder, clear=made_by.exists(), symlinks=True, with_pip=not has_pip)
        # Unlike --system-site-packages, this also reaches into a virtual environment.
        outer = [*site.getsitepackages(), *([site.USER_SITE] if site.ENABLE_USER_SITE else [])]
        (packages,) = folder.glob("lib/python*/site-packages")
        lines = [f"import site; site.addsitedir({path!r})\n" for path in outer]
        (packages / "outer.pth").write_text("".join(lines))
        made_by.write_text(sys.executable)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    return subprocess.run([python, *install, *requirements], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
