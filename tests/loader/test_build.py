"""The cache of binaries, and installing in each way that users do."""

import contextlib
import errno
import fcntl
import importlib.metadata
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import types
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ROOT, python, run

from torch_pool._loader import cache, compiler, extension
from torch_pool._loader.extension import native

LOAD = "from torch_pool._loader.extension import native; print(native().__file__)"
REPLAY = ["replay", "offload_streams", "--simulate", "--json"]
INSTALLING = (ROOT / "docs/installing.md").read_text()
STAND_IN = """
import os, pathlib, signal, sys, time
signal.alarm(60)
folder, here = pathlib.Path(sys.argv[2]), pathlib.Path(__file__).parent
(folder / "_native.so").write_text(folder.name)
(here / f"{folder.name}.started").touch()
while len(list(here.glob("*.started"))) < int(os.environ["BUILDS"]):
    time.sleep(0.01)
"""


def test_the_binary_depends_on_the_pytorch_release(monkeypatch):
    before = cache.binary_prefix()
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    assert cache.binary_prefix.__wrapped__() != before
    with pytest.raises(RuntimeError, match=r"supports PyTorch 2\.11 to 2\.14, not 2\.10\.0"):
        cache.cached_binary()


def test_a_missing_compiler_and_an_unwritable_cache_are_explained(tmp_path):
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    assert "no C++ compiler 'no-such-compiler'" in python(LOAD, env=env, check=False).stderr
    (tmp_path / "file").touch()
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "file")}
    assert "Set TORCH_EXTENSIONS_DIR" in python(LOAD, env=env, check=False).stderr


@pytest.fixture
def quick_builds(tmp_path, monkeypatch):
    """A stand-in for the compiler. It ends once BUILDS builds are under way at the same time."""
    script = tmp_path / "compiler.py"
    script.write_text(STAND_IN)
    cache.binary_prefix()  # It is a digest of the real one.
    monkeypatch.setattr(cache, "COMPILER", script)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache [1]"))
    monkeypatch.setenv("BUILDS", "1")
    return cache.cache_folder()


def no_locks(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [lambda *arguments: None, no_locks], ids=["local", "none"])
def test_machines_that_share_no_lock_leave_each_others_work_alone(quick_builds, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setenv("BUILDS", "2")
    with ThreadPoolExecutor(2) as machines:
        first = machines.submit(cache.cached_binary)
        while not list(quick_builds.glob("*/_native.so")) and not first.done():
            time.sleep(0.01)
        binaries = [machines.submit(cache.cached_binary).result(), first.result()]
    # Each still has the very file that it built, and may have mapped.
    assert len({each.read_text() for each in binaries}) == 2
    assert cache.cached_binary() in binaries


def test_a_binary_that_works_only_elsewhere_stays_and_an_abandoned_build_goes(quick_builds):
    theirs = cache.cached_binary()
    content = theirs.read_text()
    abandoned = quick_builds / f"{theirs.stem}.build-killed"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    ours = cache.cached_binary(works=lambda path: path != theirs)
    assert cache.existing_binary(works=lambda path: path != theirs) == ours
    assert (theirs.read_text(), abandoned.exists()) == (content, False)


def test_a_python_that_keeps_the_gil_off_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "flags", types.SimpleNamespace(gil=0))
        with pytest.raises(RuntimeError, match="without PYTHON_GIL=0"):
            extension._load_once.__wrapped__()


def test_a_build_reports_its_steps(quick_builds):
    cache.COMPILER.write_text(
        f"print('[1/2] c++ a', 'a warning', '[2/2] c++ b', sep='\\n'){STAND_IN}"
    )
    steps = []
    cache.cached_binary(show=lambda *step: steps.append(step))
    assert steps == [(1, 2), (2, 2)]


def test_headers_of_another_cuda_release_are_passed_over(tmp_path, monkeypatch):
    def headers(name, version=None, crt=False):
        (tmp_path / name / "crt").mkdir(parents=True)
        if version:
            (tmp_path / name / "cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
            (tmp_path / name / "cuda_runtime_api.h").touch()
        if crt:
            (tmp_path / name / "crt/host_defines.h").touch()
        return tmp_path / name

    folders = [headers("old", 12080), headers("wheel", 13000), headers("triton", crt=True)]
    monkeypatch.setattr(compiler, "_include_candidates", lambda: folders)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert compiler.find_cuda_headers() == folders[1:]
    del folders[2]
    with pytest.raises(compiler.ToolchainError, match=r"pip install .*nvidia-cuda-crt"):
        compiler.find_cuda_headers()


def test_an_installed_package_runs_its_own_binary(installed, tmp_path):
    site = Path(installed["env"]["PYTHONPATH"])
    env = installed["env"] | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = run(site / "bin/torch-pool", *REPLAY, env=env, cwd=installed["cwd"])
    assert json.loads(result.stdout)["fits"]
    assert not list(tmp_path.iterdir())


def test_installing_accepts_any_pytorch_and_the_package_accepts_prereleases(installed, monkeypatch):
    (package,) = importlib.metadata.distributions(path=[installed["env"]["PYTHONPATH"]])
    assert [each for each in package.requires if each.startswith("torch")] == ["torch"]
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+a6c236b.nv26.2")
    assert cache.unsupported_torch() is None


def test_a_wheel_ships_the_binaries_that_it_is_given_and_needs_no_compiler(slow, project, tmp_path):
    other = tmp_path / "native-2.99.0-0-0.so"
    other.write_bytes(b"for another release")
    env = {"PYTHONPATH": "", "TORCH_POOL_BINARIES": f"{other}{os.pathsep}{native().__file__}"}
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project, env=env)
    (wheel,) = tmp_path.glob("*-cp3*-linux_*.whl")
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, wheel, env={"PYTHONPATH": ""})
    env = {"PYTHONPATH": str(site), "CXX": "none", "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}
    assert python(LOAD, env=env, cwd=tmp_path).stdout.startswith(str(site))
    assert (site / "torch_pool" / other.name).exists()


@pytest.mark.parametrize("tool", ["pip", "uv pip"])
def test_the_documented_way_to_compile_while_installing_works(slow, project, tmp_path, tool):
    """The environment is new but for PyTorch, so its setuptools is as old as Python's own."""
    venv.create(tmp_path / "new", symlinks=True, with_pip=True)
    (packages,) = tmp_path.glob("new/lib/*/site-packages")
    (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    recipe = re.search(r"(pip install .*)\n(pip install --no-build-isolation \.)", INSTALLING)
    path = os.pathsep.join([str(tmp_path / "new/bin"), *compiler.script_folders(), os.defpath])
    env = {"PATH": path, "VIRTUAL_ENV": str(tmp_path / "new"), "PYTHONPATH": ""}
    for line in recipe[1], f"{recipe[2]} --no-deps":
        run(*shlex.split(line.replace("pip", tool, 1), comments=True), env=env, cwd=project)
    assert list(packages.glob("torch_pool/native-*.so"))


def kill_session(leader):
    """Ninja gives each compiler a process group of its own."""
    os.killpg(leader, signal.SIGKILL)
    for pid in (int(each.name) for each in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


def test_eight_ranks_recover_from_a_killed_build_and_a_damaged_binary(slow, tmp_path):
    # Where the compiler is ccache, the ranks may use it, but the victim must not finish early.
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
    uncached = os.environ | env | {"CCACHE_DISABLE": "1"}
    victim = subprocess.Popen(
        [sys.executable, "-c", LOAD], env=uncached, cwd=ROOT, start_new_session=True
    )
    while not list(tmp_path.glob("*/*.build-*/build.ninja")) and victim.poll() is None:
        time.sleep(0.1)
    kill_session(victim.pid)
    assert victim.wait() == -signal.SIGKILL
    damaged = tmp_path / "torch_pool" / f"{cache.binary_prefix()}-0.so"
    damaged.write_bytes(b"not a library")
    (abandoned,) = tmp_path.glob("*/*.build-*")
    os.utime(abandoned, (0, 0))

    with ThreadPoolExecutor(8) as ranks:
        results = list(ranks.map(lambda _: python(LOAD, env=env), range(8)))
    (binary,) = set(tmp_path.glob("*/*.so")) - {damaged}
    assert {result.stdout for result in results} == {f"{binary}\n"}
    assert sum("compiling" in result.stderr for result in results) == 1
    assert not list(tmp_path.glob("*/*.build-*"))


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_an_isolated_install_ships_the_same_sources(slow, project, tmp_path, way):
    pip = [sys.executable, "-m", "pip"]
    source = project
    if way == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project, env={"PYTHONPATH": ""})
        (source,) = tmp_path.glob("*.whl")
    elif way == "git":
        git = ["git", f"--git-dir={tmp_path}/repo.git", f"--work-tree={project}"]
        run(*git, "init")
        run(*git, "add", ".", ":!build", cwd=project)
        run(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "-")
        source = f"git+file://{tmp_path}/repo.git"
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, source, env={"PYTHONPATH": ""})
    outside = {"env": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    # The binary's name is a digest of the sources, so it matches only if all of them came along.
    assert python(LOAD, **outside).stdout == f"{native().__file__}\n"
    assert json.loads(run(site / "bin/torch-pool", *REPLAY, **outside).stdout)["fits"]
