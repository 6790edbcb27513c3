"""Links the measured object files and the dispatch code into a release's library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gemmery.errors import BuildError
from gemmery.release.identity import Identity
from gemmery.toolchains.diagnostics import errors_in
from gemmery.toolchains.flag_steps import FlagsByStep
from gemmery.toolchains.scratch import Compiled
from gemmery.toolchains.symbols import exported_symbols, undefined_symbols
from gemmery.toolchains.toolchain import LIBRARY, CompileRequest, Toolchain

_EXPORTS = "{ global: gemmery_*; local: *; };\n"


@dataclass(frozen=True)
class KernelObject:
    content: bytes
    flags: FlagsByStep


def link_release(
    release: Identity,
    dispatch: bytes,
    kernels: Mapping[str, KernelObject],
    toolchain: Toolchain,
    run_linker: Callable[[CompileRequest], Compiled],
) -> Compiled:
    _check_shared_libraries(kernels)
    objects = {"dispatch.o": dispatch} | {f"{name}.o": k.content for name, k in kernels.items()}
    users = dict.fromkeys(tuple(kernel.flags.link) for kernel in kernels.values())
    linking = toolchain.linking([f for flags in users for f in flags], toolchain.release_link_flags)
    exports = f"-Wl,--version-script=exports.map,-Bsymbolic,-soname=lib{release.name}.so"
    arguments = "-shared", *objects, exports, *linking, "-o", LIBRARY
    files = objects | {"exports.map": _EXPORTS.encode()}
    linked = run_linker(toolchain.request(link=arguments, files=files))
    if not linked.library:
        raise BuildError("\n".join(["the release failed to link:", *errors_in(linked.log)]))
    return linked


def _check_shared_libraries(kernels: Mapping[str, KernelObject]) -> None:
    """Refuse a link in which a kernel would get a symbol from another kernel's shared library."""
    paths = dict.fromkeys(p for kernel in kernels.values() for p in kernel.flags.shared_libraries)
    exported = {path: exported_symbols(path.read_bytes()) for path in paths}
    for name, kernel in kernels.items():
        for symbol in sorted(undefined_symbols(kernel.content)) if exported else ():
            own = next((p for p in kernel.flags.shared_libraries if symbol in exported[p]), None)
            first = next((path for path in paths if symbol in exported[path]), None)
            if first and (own is None or own.resolve() != first.resolve()):
                raise BuildError(
                    f"{name} was measured with the {symbol} of {own or 'the system'}, and "
                    f"in a release it would get that of {first}; link static libraries instead"
                )
