"""Rejects a parameter of an existing kernel that has no effect on the compiled code."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from gemmery.errors import InputError
from gemmery.sweep.existing.family import ExistingFamily
from gemmery.sweep.existing.macros import Macro
from gemmery.sweep.existing.sources import without_comments
from gemmery.sweep.expansion import Kernel
from gemmery.toolchains.machine_code import code_digest

# These match two comments in a kernel's generated header.
_ALL = re.compile(r"^// The parameters of (.*): (.*)$", re.MULTILINE)
_UNNAMED = re.compile(r"^// Those that only an included file can use: (.+)$", re.MULTILINE)
_LOCATION = re.compile(r"^(/.+?)[:(](\d+)[:)]")


def require_named(header: str, files: Callable[[], Iterable[str]]) -> None:
    """Require each parameter to appear in the source or in a file that it includes."""
    if not (unnamed := _UNNAMED.search(header)) or not (listed := _ALL.search(header)):
        return
    missing, seen = unnamed[1].split(), set[str]()
    for path in files():
        with suppress(OSError):
            seen |= set(
                re.findall(r"\w+", without_comments(Path(path).read_text(errors="replace")))
            )
        if not (missing := [name for name in missing if name not in seen]):
            return
    nearest = difflib.get_close_matches(missing[0], seen, n=1, cutoff=0.75)
    raise InputError(
        f"{listed[1]}: parameters.{missing[0]}: it has no effect, since neither the source nor a "
        f"file that it includes names it.{f' Did you mean {nearest[0]!r}?' if nearest else ''}"
    )


def own_declaration(header: str, errors: Sequence[str]) -> list[str]:
    """Explain the errors that a parameter's macro causes in a line such as `int BLOCK = 64;`."""
    names = "|".join(listed[2].split()) if (listed := _ALL.search(header)) else ""
    declaration = (
        rf"\b({names})\s*=(?!=)|\b(?:const|constexpr|typedef|enum)\b[^=(]*\s({names})\s*[;{{]"
    )
    for location in filter(None, map(_LOCATION.match, errors if names else ())):
        with suppress(OSError, IndexError):
            lines = Path(location[1]).read_text(errors="replace").split("\n")
            if found := re.search(declaration, without_comments(lines[int(location[2]) - 1])):
                name = found[1] or found[2]
                return [
                    f"{location[1]}:{location[2]}: error: this line defines the parameter {name} "
                    f"itself; put it within #ifndef {name}"
                ]
    return []


def require_effects(
    kernels: Sequence[Kernel], object_of: Callable[[Kernel], Path | None], is_whole: bool
) -> None:
    """Reject a parameter whose values all compile to the same code.

    `is_whole` means that `kernels` is the whole sweep. Otherwise the parameter might matter at
    other points, so it is rejected only if the comparison covers every value of every parameter.
    """
    by_name = {kernel.name: kernel for kernel in kernels}

    @cache
    def code(name: str) -> bytes | None:
        path = object_of(by_name[name])
        return code_digest(path.read_bytes(), name) if path else None

    for family in dict.fromkeys(kernel.family for kernel in kernels):
        if isinstance(family, ExistingFamily):
            members = [kernel for kernel in kernels if kernel.family is family]
            for macro in family.only_for_source:
                compared = _pairs_with_same_code(macro, members, code)
                is_all = is_whole and all(code(k.name) for k in members if compared)
                if compared and (is_all or _have_every_value(compared, family.macros)):
                    raise InputError(
                        f"{family.sweep_file}: parameters.{macro.name}: it has no effect, since "
                        "all its values compile to the same code. The source may use it only in "
                        "code that is never run, or have a value of its own. Remove it, or give it "
                        "one value."
                    )


def _pairs_with_same_code(
    macro: Macro, kernels: Sequence[Kernel], code: Callable[[str], bytes | None]
) -> list[Kernel]:
    """List the kernels that differ from another only in `macro`, or none if it changes any code."""
    groups: dict[tuple[object, ...], list[Kernel]] = {}
    for kernel in kernels:
        others = (value for key, value in kernel.parameters.items() if key != macro.key)
        groups.setdefault((*kernel.kind, *others), []).append(kernel)
    compared: list[Kernel] = []
    for group in (group for group in groups.values() if len(group) > 1):
        built = [kernel for kernel in group if code(kernel.name)]
        if len({code(kernel.name) for kernel in built}) > 1:
            return []
        compared += built if len(built) > 1 else []
    return compared


def _have_every_value(kernels: Sequence[Kernel], macros: Sequence[Macro]) -> bool:
    return all(len({k.point[m.key] for k in kernels}) == len(m.values) for m in macros)
