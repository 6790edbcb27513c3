"""The toolchain for NVIDIA GPUs."""

import functools
import os
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.toolchains.host import assembler_listing, find_host_compiler, reproducible_link_flags
from gemmery.toolchains.toolchain import Resources, Toolchain, find_program, program_output

_OLDEST = (12, 5)  # for cudaGetDriverEntryPointByVersion


def _from_pip() -> list[str]:
    """Find the nvcc of NVIDIA's wheels, which is in site-packages and not on PATH."""
    return [str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]


def find_nvcc() -> str:
    named = os.environ.get("NVCC")
    homes = [os.environ.get(variable) for variable in ("CUDA_HOME", "CUDA_PATH")]
    in_homes = [f"{home}/bin/nvcc" for home in homes if home]
    nvcc = (
        find_program(named)
        if named
        else find_program(*in_homes, "nvcc", "/usr/local/cuda/bin/nvcc", *_from_pip())
    )
    if nvcc is None:
        missing = f"NVCC={named} is not a program" if named else "nvcc was not found"
        raise BuildError(f"{missing}; install the CUDA toolkit, set CUDA_HOME, or pass arch=cpu")
    return os.path.realpath(nvcc)  # nvcc looks for its files beside the path it was run by


def nvcc_toolchain(arch: Arch, debug: bool) -> Toolchain:
    nvcc = find_nvcc()
    version = re.findall(r"\bV(\d+\.\d+\S*)", program_output(nvcc, "--version"))[0]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise BuildError(
            f"{nvcc} is version {version}; Gemmery needs {_OLDEST[0]}.{_OLDEST[1]} or later"
        )
    known = program_output(nvcc, "--list-gpu-code").split()
    if arch.name.removesuffix("a") not in known:
        raise BuildError(f"nvcc {version} cannot build for {arch.name}; it has {', '.join(known)}")
    host, host_identity = find_host_compiler()

    virtual = arch.name.replace("sm_", "compute_")
    code = arch.name if len(arch.capabilities) == 1 else f"[{arch.name},{virtual}]"
    target = (
        f"-gencode=arch={virtual},code={code}",
        *(["-ccbin", host] if "CXX" in os.environ else []),
    )
    flags = (
        *target, "-std=c++17", "-O1", "-Xptxas=-v",
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions",
        f"-DGEMMERY_FIRST_SM={arch.capabilities[0]}", f"-DGEMMERY_LAST_SM={arch.capabilities[-1]}",
        *(["-g", "-lineinfo"] if debug else []),
    )  # fmt: skip
    # Nothing is separately compiled, so the host's compiler links. No shell then sees a path.
    folders = _runtime_folders(nvcc)
    search = [f"-L{path}" for folder in folders for path in (folder, folder / "stubs")]
    link = (*search, "-Wl,--as-needed", "-Wl,--no-undefined", *reproducible_link_flags(debug))
    return Toolchain(
        nvcc,
        host,
        f"nvcc {version}, {host_identity}",
        suffix=".cu",
        language=("-x", "cu"),
        host_language=("-x", "c++", "-DGEMMERY_GPU", "-include", "cuda_runtime.h"),
        flags=flags,
        link_flags=(
            *link,
            f"-l:libcudart.so.{version.partition('.')[0]}",  # the pip toolkit has no libcudart.so
            *(word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")),
        ),
        release_link_flags=(*link, "-lcudart_static", "-lrt", "-lpthread", "-ldl"),
        read_resources=read_resources,
        forward_to_link=functools.partial(_through_nvcc, folders),
        assembler_listing=tuple(f"-Xcompiler={x}" for x in assembler_listing(host_identity)),
    )


def _through_nvcc(runtime_folders: Sequence[Path], flags: Sequence[str]) -> list[str]:
    """Rewrite link flags for nvcc. The -L is for pip's toolkit, which has lib/ but no lib64/."""
    words = [f"-L{folder}" for folder in runtime_folders]
    for previous, flag in pairwise(("", *flags)):
        is_known = flag.startswith(("-l", "-L", "-Xlinker")) or previous == "-Xlinker"
        if flag.startswith("-Wl,"):  # nvcc would split it at its commas.
            words.append(f"-Xlinker={flag.removeprefix('-Wl,')}")
        else:
            words.append(flag if is_known else f"-Xcompiler={flag}")
    return words


def _runtime_folders(nvcc: str) -> list[Path]:
    """Find this toolkit's libcudart, so that a kernel's library loads with no set-up."""
    plan = program_output(nvcc, "--dryrun", "-x", "cu", "-E", os.devnull)
    libraries = " ".join(re.findall(r"^#\$ LIBRARIES=(.*)", plan, re.MULTILINE))
    named = (Path(folder).resolve() for folder in re.findall(r'"-L([^"]+)"', libraries))
    folders = (*named, Path(nvcc).parents[1] / "lib")
    return [folder for folder in folders if any(folder.glob("libcudart.so.*"))][:1]


def read_resources(log: str) -> Resources:
    """Read the largest resource use among a library's functions from the output of `ptxas -v`."""

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    serialised = re.search(r"(C75\d\d).*wgmma\.mma_async instructions are serialized", log)
    return Resources(
        most(r"Used (\d+) registers"),
        most(r"(\d+) bytes smem"),
        most(r"(\d+) bytes spill stores"),
        f"ptxas serialised its wgmma instructions ({serialised[1]})" if serialised else None,
    )
