"""The functions by which a Dask worker describes itself and compiles."""

import functools
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmery.archs import ARCHS, Arch
from gemmery.bench.placement import model_and_driver, visible_devices
from gemmery.cluster.registry import Offer
from gemmery.cluster.version import Refused
from gemmery.contracts.device import DeviceInfo
from gemmery.contracts.operation import Operation
from gemmery.files import device_lock_folder, digest, folder_lock
from gemmery.pipeline.backends import baseline_names
from gemmery.runtime import DeviceError
from gemmery.runtime.processor import supported_instruction_sets
from gemmery.toolchains.discovery import toolchain_for
from gemmery.toolchains.scratch import Compiled, compile_in_scratch
from gemmery.toolchains.toolchain import CompileRequest, Toolchain


class Busy(Exception):
    """Another build holds the device. Waiting would take a worker's thread from that build."""


def raise_busy() -> None:
    raise Busy


@dataclass(frozen=True)
class Target:
    build: str  # unique to a build, so that a replaced compiler is noticed
    arch: Arch
    debug: bool


@dataclass(frozen=True)
class RemoteDevice:
    device: DeviceInfo
    baselines: dict[str, str]


def gpu_arch(amount: int) -> list[Offer[str]]:
    """Offer the newest arch that one of the worker's GPUs runs."""
    gpu_archs = [arch for arch in ARCHS.values() if arch.kind != "cpu"]
    for arch in sorted(gpu_archs, key=lambda arch: -arch.capabilities.start):
        with suppress(DeviceError):
            return [Offer(arch.name, arch.name) for _ in visible_devices(arch)[:amount]]
    raise DeviceError("it sees no GPU that Gemmery can drive")


def best_isa(amount: int) -> list[Offer[str]]:
    isa = supported_instruction_sets()[-1]
    return [Offer(isa, isa)]


def devices(amount: int, arch: Arch, operations: Sequence[Operation]) -> list[Offer[RemoteDevice]]:
    found = visible_devices(arch)[:amount]
    baselines = baseline_names(operations, found[0].kind)
    libraries = ", ".join(sorted(set(filter(None, baselines.values())))) or "no vendor library"
    return [
        Offer(f"{model_and_driver(one)} with {libraries}", RemoteDevice(one, baselines))
        for one in found
    ]


@functools.lru_cache(maxsize=32)
def _compiler(target: Target) -> Offer[Toolchain]:
    toolchain = toolchain_for(target.arch, target.debug)
    # Flags may name a toolkit's folder, which then ends up in each library.
    flags = digest(shlex.join((*toolchain.flags, *toolchain.link_flags, *toolchain.variables)))[:8]
    return Offer(f"{toolchain.identity} (flags {flags})", toolchain)


def compiler(amount: int, target: Target) -> list[Offer[Toolchain]]:
    return [_compiler(target)]


def compile_request(target: Target, identity: str, request: CompileRequest) -> Compiled | None:
    """Compile on this worker, or return None while its cpu is timing kernels."""
    own, never = _compiler(target), threading.Event()
    if own.identity != identity:  # a new worker has taken the address of one that was admitted
        raise Refused(f"it has {own.identity}, and this build uses {identity}")
    with suppress(Busy), folder_lock(device_lock_folder("cpu"), raise_busy, never, shared=True):
        programs = replace(request, compiler=own.item.compiler, linker=own.item.linker)
        return compile_in_scratch(programs, never)
    return None
