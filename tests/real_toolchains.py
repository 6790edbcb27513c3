"""Installs the real toolchains that the tests try, each into a folder of its own.

    python tests/real_toolchains.py            installs all of them, which takes about 5 GB
    python tests/real_toolchains.py NAME...    installs only those

They go under GEMMERY_TOOLCHAINS, or else under the user's cache. Those from conda-forge need
micromamba, mamba or conda, and are skipped without one. A test skips if its toolchain is absent.

`pytest -m '' tests/machines` then tries them all. With each GPU toolchain, a kernel of each kind
compiles and a release links, but nothing runs on a GPU. The versions of hip-python and
cuda-bindings are tried against stand-in drivers. CI tries only the oldest toolchains.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("GEMMERY_TOOLCHAINS") or _CACHE / "gemmery/toolchains").absolute()


@dataclass(frozen=True)
class Recipe:
    conda: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()  # other recipes, which `arrange` draws on
    arrange: Callable[[Path], None] = lambda folder: None


def _add_numpy(folder):
    """All that a release's wheel needs."""
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "numpy", "ml_dtypes"], check=True)


def _cuda(version):
    parts = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cuobjdump", "cuda-nvdisasm")
    return Recipe(conda=(f"cuda-version={version}", *parts))


def _keep_only_headers(folder):
    (folder / "triton/backends/amd/include/hip").rename(folder / "hip")
    shutil.rmtree(folder / "triton")


def _clang(version):
    return Recipe(
        conda=tuple(f"{p}={version}" for p in ("clangxx", "clang-tools", "lld", "llvm-tools"))
    )


def _rocm(clang, *flags, parts=()):
    """A folder to use as ROCM_PATH. Its amdclang++ runs that clang with the system's libstdc++."""

    def arrange(folder):
        runtime = FOLDER / "hip-runtime-6"
        for link, target in {
            "include/hip": FOLDER / "hip-headers-6/hip",
            "lib": runtime / "lib",
            "amdgcn": runtime / "lib/amdgcn",
        }.items():
            (folder / link).parent.mkdir(exist_ok=True)
            (folder / link).symlink_to(target)
        (folder / "share/hip").mkdir(parents=True)  # by which clang knows a HIP installation
        (folder / "share/hip/version").write_text("HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=1\n")
        host = ("--no-default-config", "--target=x86_64-linux-gnu", "--gcc-toolchain=/usr")
        compiler = folder / "bin/amdclang++"
        compiler.parent.mkdir()
        quiet = ("--start-no-unused-arguments", *flags, "--end-no-unused-arguments")  # in a link
        compiler.write_text(f'#!/bin/sh\nexec {shlex.join([str(clang), *host, *quiet])} "$@"\n')
        compiler.chmod(0o755)

    return Recipe(parts=("hip-runtime-6", *parts, "hip-headers-6"), arrange=arrange)


RECIPES = {
    "python-3.10": Recipe(
        conda=("python=3.10", "pip"), arrange=_add_numpy
    ),  # the oldest that a release's wheel takes
    "python-3.15": Recipe(conda=("python=3.15", "pip"), arrange=_add_numpy),
    "gcc-11": Recipe(conda=("gxx=11",)),
    "clang-19-openmp": Recipe(conda=("clangxx=19", "llvm-openmp=19")),
    "cuda-12.6": _cuda("12.6"),
    "cuda-12.8": _cuda("12.8"),
    "cuda-12.9": _cuda("12.9"),
    "cuda-pip-13": Recipe(pip=("cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*",)),
    # conda-forge's HIP runtime comes without its headers. Triton's wheel has those of ROCm 6.1.
    "hip-headers-6": Recipe(pip=("--no-deps", "triton==3.2.0"), arrange=_keep_only_headers),
    "hip-runtime-6": Recipe(conda=("hip-runtime-amd=6.3.3", "rocm-device-libs=6.4")),
    "clang-17": _clang(17),
    "clang-19": _clang(19),
    # The device libraries are LLVM 19's bitcode, which clang 17 cannot read.
    "rocm-clang-17": _rocm(
        FOLDER / "clang-17/bin/clang++",
        "-nogpulib",
        "-DGEMMERY_NO_DEVICE_LIBRARY",
        parts=("clang-17",),
    ),
    "rocm-clang-19": _rocm(FOLDER / "clang-19/bin/clang++", parts=("clang-19",)),
    "rocm-clang-22": _rocm("clang++-22"),  # Debian's
    "cuda-bindings-12": Recipe(pip=("--no-deps", "cuda-bindings==12.9.0")),
    "hip-python-6": Recipe(pip=("--no-deps", "hip-python==6.2.*")),
    "hip-python-7": Recipe(pip=("--no-deps", "hip-python==7.2.*")),
}


def _stamp(name):
    return FOLDER / name / ".installed"


def _description(name):
    """Compiled packages from pip serve only the Python that installed them."""
    recipe = RECIPES[name]
    return repr((recipe.conda, recipe.pip, recipe.parts, recipe.pip and sys.version_info[:2]))


def is_installed(name):
    return _stamp(name).exists() and _stamp(name).read_text() == _description(name)


def install(name):
    """Says whether it is there now."""
    if is_installed(name):
        return True
    recipe, folder = RECIPES[name], FOLDER / name
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if (recipe.conda and not conda) or not all(map(install, recipe.parts)):
        print(f"Skipping {name} and its tests: it needs micromamba, mamba or conda", flush=True)
        return False
    print(f"Installing {name} into {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    if recipe.conda:
        create = [conda, "create", "--quiet", "--yes", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *recipe.conda], check=True)
    if recipe.pip:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--target", folder, *recipe.pip], check=True)
    folder.mkdir(parents=True, exist_ok=True)
    recipe.arrange(folder)
    _stamp(name).write_text(_description(name))
    return True


def toolchain(name):
    """Its folder, for a test."""
    import pytest

    if not is_installed(name):
        pytest.skip(f"needs `python tests/real_toolchains.py {name}`")
    return FOLDER / name


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(RECIPES):
        sys.exit(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(RECIPES)}")
    for name in sys.argv[1:] or RECIPES:
        install(name)
