"""What a Dask worker does for a build, besides measuring: it describes itself, and compiles."""

import functools
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmery.archs import ARCHS, Arch
from gemmery.bench.placement import make_of, visible_devices
from gemmery.cluster.roster import Offer
from gemmery.cluster.version import Refused
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.files import device_lock_folder, digest, folder_lock
from gemmery.pipeline.sites import baseline_names
from gemmery.runtime import DeviceError
from gemmery.runtime.processor import supported_instruction_sets
from gemmery.toolchains.discovery import toolchain_for
from gemmery.toolchains.scratch import Compiled, compile_in_scratch
from gemmery.toolchains.toolchain import CompileRequest, Toolchain


class Busy(Exception):
    """Another build holds the device. A task that waited would keep a thread from that build."""


def raise_busy() -> None:
    raise Busy


@dataclass(frozen=True)
class Target:
    build: str  # unique, so that a compiler that was replaced since the last build is noticed
    arch: Arch
    debug: bool


@dataclass(frozen=True)
class Seat:
    device: DeviceInfo
    baselines: dict[str, str]


def gpu_arch(amount: int) -> list[Offer[str]]:
    """The newest that one of its GPUs runs."""
    gpu_archs = [arch for arch in ARCHS.values() if arch.kind != "cpu"]
    for arch in sorted(gpu_archs, key=lambda arch: -arch.capabilities.start):
        with suppress(DeviceError):
            return [Offer(arch.name, arch.name) for _ in visible_devices(arch)[:amount]]
    raise DeviceError("it sees no GPU that Gemmery can drive")


def best_isa(amount: int) -> list[Offer[str]]:
    isa = supported_instruction_sets()[-1]
    return [Offer(isa, isa)]


def devices(amount: int, arch: Arch, operations: Sequence[Operation]) -> list[Offer[Seat]]:
    found = visible_devices(arch)[:amount]
    baselines = baseline_names(operations, found[0].kind)
    libraries = ", ".join(sorted(set(filter(None, baselines.values())))) or "no vendor library"
    return [Offer(f"{make_of(one)} with {libraries}", Seat(one, baselines)) for one in found]


@functools.lru_cache(maxsize=32)
def _compiler(target: Target) -> Offer[Toolchain]:
    toolchain = toolchain_for(target.arch, target.debug)
    # Flags may hold a toolkit's folder, which then is in each library's bytes.
    flags = digest(shlex.join((*toolchain.flags, *toolchain.link_flags, *toolchain.variables)))[:8]
    return Offer(f"{toolchain.identity} (flags {flags})", toolchain)


def compiler(amount: int, target: Target) -> list[Offer[Toolchain]]:
    return [_compiler(target)]


def compile_request(target: Target, identity: str, request: CompileRequest) -> Compiled | None:
    """None while this machine's cpu is being timed."""
    own, never = _compiler(target), threading.Event()
    if own.identity != identity:  # a new worker has taken the address of one that was admitted
        raise Refused(f"it has {own.identity}, and this build uses {identity}")
    with suppress(Busy), folder_lock(device_lock_folder("cpu"), raise_busy, never, shared=True):
        programs = replace(request, compiler=own.item.compiler, linker=own.item.linker)
        return compile_in_scratch(programs, never)
    return None
