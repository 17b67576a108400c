"""Compiling against the installed PyTorch: `python compiler.py SOURCES FOLDER`.

It imports nothing of torch_pool. A C++ compiler is enough; nvcc is never run.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fvisibility=hidden", "-fno-plt"]
FLAGS += ["-DAT_PER_OPERATOR_HEADERS"]  # Or some headers of PyTorch declare every operator.
# Small layers share a unit too. `pool` stays alone, because a hit inlines all that it can see.
_UNITS = dict.fromkeys(("base", "heap", "ledger", "order", "pages", "pinned", "sim"), "lower")
_UNITS |= dict.fromkeys(("cooperation", "guard", "share", "trace"), "upper")
_UNITS |= dict.fromkeys(("uses", "debug"), "offload")


class ToolchainError(Exception):
    """Something that the build needs is missing. The message says how to get it."""


def find_compiler() -> str:
    name = os.environ.get("CXX", "c++")
    if (found := shutil.which(name.split()[0])) is None:
        raise ToolchainError(f"no C++ compiler {name!r} was found; install g++ 11+, or set CXX")
    return found


def script_folders() -> list[str]:
    """Where pip puts programs, for this environment and any that it extends, activated or not."""
    extended = (Path(entry).parent.parent.parent / "bin" for entry in sys.path)
    return [str(folder) for folder in (Path(sys.executable).parent, *extended)]


def find_ninja() -> str:
    places = [os.environ.get("PATH", ""), *script_folders()]
    if (found := shutil.which("ninja", path=os.pathsep.join(places))) is None:
        raise ToolchainError("ninja was not found; run `pip install ninja`")
    return found


def _include_candidates() -> Iterator[Path]:
    """The pip packages come first, because they match PyTorch's own build."""
    for entry in sys.path:
        yield from sorted(Path(entry).glob("nvidia/cu*/include"))
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parent.parent))
    for root in filter(None, [*roots, "/usr/local/cuda"]):
        yield Path(root, "include")
        yield from sorted(Path(root).glob("targets/*/include"))
    for entry in sys.path:
        yield Path(entry, "triton/backends/nvidia/include")


def _cuda_major(folder: Path) -> int | None:
    if not all((folder / name).is_file() for name in ("cuda.h", "cuda_runtime_api.h")):
        return None
    text = (folder / "cuda.h").read_text(errors="replace")
    match = re.search(r"#define CUDA_VERSION (\d+)", text)
    return int(match[1]) // 1000 if match else None


def find_cuda_headers() -> list[Path]:
    """The folders with CUDA's headers. PyTorch's wheels bring all of them but `crt/`."""
    import torch

    major = int(str(torch.version.cuda).split(".")[0])
    folders = list(_include_candidates())
    main = next((folder for folder in folders if _cuda_major(folder) == major), None)
    crt = next((f for f in [main, *folders] if f and (f / "crt/host_defines.h").is_file()), None)
    if main is None or crt is None:
        packages = (
            f"'nvidia-cuda-runtime=={major}.*' 'nvidia-cuda-crt=={major}.*'"
            if major >= 13
            else f"nvidia-cuda-runtime-cu{major} nvidia-cuda-nvcc-cu{major}"
        )
        raise ToolchainError(
            f"the headers of CUDA {major} were not found; run `pip install {packages}`,"
            " or set CUDA_HOME to a toolkit of that release"
        )
    return list(dict.fromkeys([main, crt]))


def _cuda_libraries() -> list[str]:
    """PyTorch's CUDA libraries, and the very runtime that it has loaded."""
    loaded = re.search(r"/.*/libcudart[^/\s]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return ["-lc10_cuda", "-ltorch_cuda", f"'{loaded[0]}'" if loaded else "-lcudart"]


def compile_extension(name: str, files: Sequence[Path], include: Path, folder: Path) -> None:
    """Compile `files` into `folder`/`name`.so, with CUDA if PyTorch has it."""
    import torch
    from torch.utils import cpp_extension

    find_compiler()
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(Path(find_ninja()).parent)])
    flags, libraries = [*FLAGS, f"-I'{include}'"], []
    if torch.version.cuda is not None:
        flags += ["-DTORCH_POOL_WITH_CUDA", *(f"-isystem '{f}'" for f in find_cuda_headers())]
        libraries = _cuda_libraries()
    # With `with_cuda`, PyTorch would guess at a toolkit and at GPU architectures.
    cpp_extension.load(
        name,
        [str(file) for file in files],
        extra_cflags=flags,
        extra_ldflags=libraries,
        build_directory=str(folder),
        with_cuda=False,
        is_python_module=False,
        verbose=True,  # The caller follows the build by ninja's lines.
    )


def join_layers(sources: Path, folder: Path) -> list[Path]:
    """One unit for each layer, so that the large headers are parsed once and not once a file."""
    import torch

    layers: dict[str, str] = {}
    for file in sorted(sources.glob("*/*.cpp")):
        layer = file.parent.name
        if torch.version.cuda is not None or not (layer == "torch" or file.match("cuda_*")):
            unit = _UNITS.get(layer, layer)
            layers[unit] = layers.get(unit, "") + f'#include "{layer}/{file.name}"\n'
    for layer, text in layers.items():
        (folder / f"{layer}.cpp").write_text(text)
    return [folder / f"{layer}.cpp" for layer in sorted(layers, reverse=True)]


def _main(sources: Path, folder: Path) -> None:
    try:
        compile_extension("_native", join_layers(sources, folder), sources, folder)
    except ToolchainError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
