"""The toolchain for AMD GPUs: ROCm's compiler, or else the system's clang and HIP headers."""

import os
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import BuildError
from gemmery.locations import rocm_roots
from gemmery.toolchains.host import compiler_identity, reproducible_link_flags
from gemmery.toolchains.toolchain import Resources, Toolchain, find_program

# Composable Kernel builds with these. They change occupancy and timing, and some LLVMs lack some.
TUNING_FLAGS = (
    ("-fno-offload-uniform-block",),
    ("-mllvm", "--lsr-drop-solution=1"),
    ("-mllvm", "-enable-post-misched=0"),
    ("-mllvm", "-amdgpu-early-inline-all=true"),
    ("-mllvm", "-amdgpu-function-calls=false"),
    ("-mllvm", "-enable-noalias-to-md-conversion=0"),
    ("-mllvm", "-amdgpu-coerce-illegal-types=1"),
)
_SYSTEM_CLANGS = (*(f"clang++-{version}" for version in range(30, 16, -1)), "clang++")
# A system's HIP headers may be older than its clang, and come with no device library that fits.
_SYSTEM_FLAGS = (
    "--rocm-path=/usr", "-nogpulib", "-DGEMMERY_NO_DEVICE_LIBRARY",
)  # fmt: skip


def find_hip_compiler() -> tuple[str, Path | None]:
    """Return the compiler's path, and the root of its ROCm installation if it has one."""
    for root in rocm_roots():
        names = ("bin/amdclang++", "llvm/bin/clang++", "bin/hipcc")
        if compiler := find_program(*(str(root / name) for name in names)):
            return compiler, root
    clang = find_program(*_SYSTEM_CLANGS)
    if clang is None or not Path("/usr/include/hip/hip_runtime.h").exists():
        raise BuildError(
            "no HIP compiler was found; install ROCm and set ROCM_PATH, or install clang, lld and "
            "the HIP headers (on Debian: clang-22 lld-22 clang-tools-22 libamdhip64-dev)"
        )
    return clang, None


def _accepts(compiler: str, flags: Sequence[str]) -> bool:
    probe = ("-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-fsyntax-only")
    command = [compiler, *probe, *flags, os.devnull]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def hip_toolchain(arch: Arch, debug: bool) -> Toolchain:
    compiler, root = find_hip_compiler()
    identity, target = compiler_identity(compiler), f"--offload-arch={arch.name}"
    with ThreadPoolExecutor() as pool:
        known, *accepted = pool.map(lambda f: _accepts(compiler, (target, *f)), ((), *TUNING_FLAGS))
    if not known:
        raise BuildError(f"{compiler} ({identity}) cannot build for {arch.name}")
    version_header = (root or Path("/usr")) / "include/hip/hip_version.h"
    version = re.findall(
        r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", version_header.read_text()
    )
    tuning = [flag for flag, taken in zip(TUNING_FLAGS, accepted, strict=True) if taken]
    flags = (
        target, "-std=c++17", "-O3", "-Xarch_host", "--optimize=1", "-fPIC", "-fvisibility=hidden",
        "-fno-exceptions",
        "-fuse-cuid=none",  # it would hash the scratch folder's path into the library
        # clang would parse <complex> twice for each kernel, which is a fifth of its time.
        "-D__CLANG_CUDA_WRAPPERS_COMPLEX",
        "-D__AMDGCN_WAVEFRONT_SIZE=64",  # ROCm 6's headers need it, and clang 22 dropped it
        "-Rpass-analysis=kernel-resource-usage", f"-DGEMMERY_GFX={arch.name}",
        # By itself, clang would let a system's HIP headers hide ROCm's.
        *((f"--rocm-path={root}", f"-isystem{root}/include") if root else _SYSTEM_FLAGS),
        *(part for flag in tuning for part in flag),
        *(["-gline-tables-only"] if debug else []),
    )  # fmt: skip
    folders = (f"-L{root}/lib", f"-Wl,-rpath,{root}/lib") if root else ()
    link = (
        "-Qunused-arguments",
        *folders,
        "-lamdhip64",
        "-Wl,--no-undefined",
        *reproducible_link_flags(debug),
    )
    return Toolchain(
        compiler,
        compiler,
        f"{identity}, HIP {'.'.join(version)}",
        suffix=".hip",
        language=("-x", "hip"),
        flags=flags,
        link_flags=link,
        release_link_flags=link,
        read_resources=read_resources,
        part_identity=("-cuid=part_{}",),
    )


def read_resources(log: str) -> Resources:
    """Read the largest resource use among a library's kernels from the compiler's remarks."""

    def each(label: str) -> list[int]:
        return [int(number) for number in re.findall(rf"remark: +{re.escape(label)}: (\d+)", log)]

    registers = map(sum, zip(each("VGPRs"), each("AGPRs"), strict=False))
    return Resources(
        max(registers, default=0),
        max(each("LDS Size [bytes/block]"), default=0),
        max(each("ScratchSize [bytes/lane]"), default=0),
    )
