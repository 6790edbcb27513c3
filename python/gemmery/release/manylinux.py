"""Chooses a wheel's manylinux tag (PEP 600), which names the oldest glibc that it works with."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemmery.errors import BuildError
from gemmery.runtime import libtorch
from gemmery.runtime.elf import SharedLibrary, read_library
from gemmery.runtime.requirements import newest_version
from gemmery.toolchains.toolchain import program_output

OPENMP_RUNTIME = "libgomp.so.1"
# The libraries that auditwheel lets a wheel take from the system.
_ON_EVERY_SYSTEM = (
    "ld-linux", "libc.so.6", "libm.so.6", "libmvec.so.1", "libdl.so.2", "librt.so.1",
    "libpthread.so.0", "libutil.so.1", "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1",
)  # fmt: skip
# These must match the machine's driver, so no wheel carries them. auditwheel calls that --exclude.
_WITH_THE_DRIVER = ("libcuda.so.", "libamdhip64.so.")
_FROM_ELSEWHERE = (*_ON_EVERY_SYSTEM, *_WITH_THE_DRIVER, *libtorch.LIBRARY_PREFIXES)
# The newest symbol versions that each manylinux policy allows on x86_64 and aarch64. A test checks
# them against auditwheel, which has no public API. The loader needs glibc 2.27 for memfd_create.
_POLICIES = {
    (2, 27): {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    (2, 28): {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    (2, 31): {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    (2, 34): {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    (2, 35): {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    (2, 39): {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


@dataclass(frozen=True)
class WheelPlatform:
    tag: str
    carried: Mapping[str, bytes]  # the libraries to bundle, by their paths in the release
    obstacle: str = ""  # why the tag is not a manylinux one


def wheel_platform(content: bytes, compiler: str) -> WheelPlatform:
    library = read_library(content)
    carried = _openmp_runtime(library, compiler)
    libraries = [library, *map(read_library, carried.values())]
    foreign = {
        name
        for each in libraries
        for name in each.needed
        if name not in carried and not name.startswith(_FROM_ELSEWHERE)
    }
    glibc = oldest_glibc(libraries)
    if foreign or not glibc:
        lacked = ", ".join(sorted(foreign)) or "a newer libstdc++ or libgcc_s"
        return WheelPlatform(f"linux_{library.machine}", {}, f"it needs {lacked}")
    tag = f"manylinux_{glibc[0]}_{glibc[1]}_{library.machine}"
    return WheelPlatform(tag, {f"lib/{name}": content for name, content in carried.items()})


def oldest_glibc(libraries: list[SharedLibrary]) -> tuple[int, ...] | None:
    """Return the glibc version of the oldest policy that allows all that the libraries need."""

    def newest(family: str) -> tuple[int, ...]:
        return max(newest_version(library, family) for library in libraries)

    glibc = newest("GLIBC")[:2]
    for policy, limits in _POLICIES.items():
        if all(newest(family) <= limit for family, limit in limits.items()):
            # From 2.34, every version of glibc has a policy.
            between = [listed for listed in _POLICIES if glibc <= listed <= (2, 34)]
            return max(policy, min(between, default=glibc))
    return None


def _openmp_runtime(library: SharedLibrary, compiler: str) -> dict[str, bytes]:
    """Read the compiler's libgomp, if the library needs it and this machine has the compiler."""
    if OPENMP_RUNTIME in library.needed:
        with suppress(OSError, ValueError, BuildError):
            path = program_output(compiler, f"-print-file-name={OPENMP_RUNTIME}").strip()
            content = Path(path).read_bytes()
            found = read_library(content)
            if (found.machine, found.soname) == (library.machine, OPENMP_RUNTIME):
                return {OPENMP_RUNTIME: content}
    return {}
