"""The contract that a kernel family meets, and the loading of one from its folder."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType
from typing import Any

from gemmery.archs import ARCHS, KINDS, Arch
from gemmery.contracts.cases import Shape
from gemmery.contracts.operation import Operation
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.errors import InputError, unknown
from gemmery.operations.ops import ops_in
from gemmery.plugins import load_module
from gemmery.toolchains.flags import declared_flags

Point = Mapping[str, Any]  # arch, operation, dtype, layout and the compile-time parameters
Options = Mapping[str, Value]  # the run-time parameters
# A list for every arch, or one for each of some archs and kinds of arch.
Declared = Sequence[str | Path] | Mapping[str, Sequence[str | Path]]
DECLARATIONS = ("include_dirs", "flags", "libraries")  # the fields here, and the keys of a sweep
# Points, spaces, traits and templates already use these names.
TAKEN_NAMES = (
    "arch", "isa", "operation", "variant", "dtype", "layout", "family", "name", "tiling", "traits",
    "registry_entry",
)  # fmt: skip


@dataclass(frozen=True)
class Tiling:
    """A kernel's tile shapes, for Composable Kernel's queries and for locating wrong results."""

    tile: Shape = (0, 0, 0)
    warps: Shape = (0, 0, 0)
    warp_tile: Shape = (0, 0, 0)
    threads: int = 0
    persistent: bool = False
    double_buffer: bool = False

    def __post_init__(self) -> None:
        if len(self.tile) != 3:
            raise InputError(f"a Tiling's tile is (m, n, k), not {self.tile}")


@dataclass(frozen=True, eq=False)
class Family:
    """Kernels that one template generates, with their parameters and rules.

    A folder's `family.py` defines one as FAMILY, beside its `kernel.hpp.j2`.

    A rule returns why a point is illegal, or None. Its arguments name what it looks at: any
    parameters, `arch`, `operation`, `dtype` and `layout`, or `**point`. Expansion calls it as soon
    as those are fixed, and so rejects whole branches of a space at once.
    """

    operation: Operation
    archs: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    spell: Callable[[Point], str]  # the name, after operation, dtype and layout
    rules: tuple[Callable[..., str | None], ...] = ()
    options: tuple[Parameter, ...] = ()  # options.hpp.j2 turns these into a C++ struct
    resolve: Callable[[Point], Point] = dict  # replaces words by the numbers that they stand for
    template_values: Callable[[Point], Mapping[str, object]] = lambda point: {}
    dynamic_shared_bytes: Callable[[Point], int] = lambda point: 0
    essential_options: Callable[[Options], Options] = dict  # drops options that have no effect
    repeatable: Callable[[Mapping[str, str]], bool] = lambda options: True
    tiling: Callable[[Point], Tiling] = lambda point: Tiling()
    variants: tuple[str, ...] = ()  # the features of its operation that it implements
    # The values with which a kernel takes every shape and alignment, if any kernel does.
    general: Mapping[str, Value] | None = None
    folder: Path = field(default_factory=Path)  # set on loading
    # For this family's kernels alone. Paths are relative to its folder.
    include_dirs: Declared = ()
    flags: Declared = ()
    libraries: Declared = ()  # names as -l takes them, or .a, .so and .o files
    # Names the order in which a candidate sums. Those with the same name give a row the same bits,
    # whatever the other rows are. None promises nothing.
    summation: Callable[[Point, Mapping[str, str]], str | None] = lambda point, options: None
    advice: str = ""  # shown once, after any of its kernels is wrong or crashes
    # A rough time, from a point, its options and a problem's sizes. It guides a search and ranks a
    # shortlist. The families of one sweep need one unit. The shipped ones use microseconds.
    estimate: Callable[[Point, Options, Mapping[str, int]], float] | None = None
    # `estimate` also takes NumPy arrays of parameters and options, and broadcasts them.
    estimates_arrays: bool = False

    def reach(self, point: Point) -> int:
        """Ranks kernels by how many sizes they accept, for a family with no `general` one."""
        return 0

    def flags_at(self, point: Point) -> tuple[str, ...]:
        """The compiler flags that depend on the point. They follow all the others."""
        return ()

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def template(self) -> Path:
        return self.folder / "kernel.hpp.j2"

    def flags_on(self, arch: Arch) -> tuple[str, ...]:
        """The family's include folders, flags and libraries, as flags with absolute paths."""
        flags: tuple[str, ...] = ()
        for key in DECLARATIONS:
            values = getattr(self, key)
            if isinstance(values, Mapping):
                values = values.get(arch.name, values.get(arch.kind, ()))
            try:
                flags += declared_flags(key, map(str, values), self.folder)
            except InputError as error:
                raise InputError(f"{self.folder / 'family.py'}: {key}: {error}") from None
        return flags

    def is_repeatable(self, spelled: str) -> bool:
        """Whether these options give the same bits on every run."""
        return self.repeatable(_options_in(spelled))

    def summation_of(self, point: Point, spelled: str) -> str | None:
        order = self.summation(point, _options_in(spelled))
        return None if order is None else f"{self.name}: {order}"

    def spell_options(self, options: Options) -> str:
        """The text that the C ABI takes. Equivalent settings are spelled alike."""
        defaults = {option.name: option.default for option in self.options}
        return " ".join(
            f"{name}={int(value) if isinstance(value, bool) else value}"
            for name, value in self.essential_options(options).items()
            if value != defaults.get(name)
        )


def _options_in(spelled: str) -> dict[str, str]:
    return dict(option.split("=") for option in spelled.split())


class Families:
    """The families in a list of `kernels` folders, loaded when first named."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._files = {
            file.parent.name: file for root in reversed(roots) for file in root.glob("*/family.py")
        }
        self._loaded: dict[str, Family] = {}
        self._roots = tuple(roots)

    @property
    def ops(self) -> dict[str, Op]:
        return ops_in(self._roots)

    def named(self, name: str) -> Family:
        if name not in self._files:
            raise InputError(unknown("family", name, sorted(self._files)))
        if name not in self._loaded:
            self._loaded[name] = _load(self._files[name])
        return self._loaded[name]


def _load(file: Path) -> Family:
    module, source_digest = load_module(file)
    family = getattr(module, "FAMILY", None)
    if not isinstance(family, Family):
        raise InputError(f"{file} must define FAMILY = Family(...)")
    if mistake := next(_mistakes(family), None):
        raise InputError(f"{file}: {mistake}")
    operation = family.operation
    # A shipped operation has a digest already, unless this is a subclass of it.
    if not operation.source_digest or not type(operation).__module__.startswith("gemmery."):
        operation = copy.copy(operation)
        object.__setattr__(operation, "source_digest", source_digest)
    return replace(family, operation=operation, folder=file.parent)


def _mistakes(family: Family) -> Iterator[str]:
    """Yields a family's mistakes. Take only the first, since later checks assume it is fixed."""
    operation = family.operation
    if not isinstance(operation, Operation):
        yield f"operation must be GEMM or what declare_operation returns, not {operation!r}"
    for name, items, kind in (
        ("archs", family.archs, str),
        ("parameters", family.parameters, Parameter),
        ("options", family.options, Parameter),
        ("rules", family.rules, FunctionType),
    ):
        if not isinstance(items, tuple | list):
            yield f"{name} must be a tuple; one of a single item needs a comma"
        yield from (
            f"in {name}, {i!r} is no {kind.__name__}" for i in items if not isinstance(i, kind)
        )
    yield from (unknown("arch", arch, ARCHS) for arch in family.archs if arch not in ARCHS)
    for key in DECLARATIONS:
        yield from _declaration_mistakes(key, getattr(family, key))

    names = list(TAKEN_NAMES)
    for parameter in (*family.parameters, *family.options):
        if parameter.name in names:
            yield f"the name {parameter.name!r} is taken, and cannot be this parameter's"
        names.append(parameter.name)
        for word in (parameter.name, *parameter.choices):
            if isinstance(word, str) and word != word.lower():
                yield f"{word!r} must be in lower case, as sweeps are read"
    own = [parameter.name for parameter in family.parameters]
    if not isinstance(family.general, Mapping | None):
        yield f"general must map parameters to values, or be {{}}, not {family.general!r}"
    yield from (
        unknown("parameter in general", n, own) for n in family.general or () if n not in own
    )


def _declaration_mistakes(key: str, declared: Declared) -> Iterator[str]:
    by_arch = declared if isinstance(declared, Mapping) else {"cpu": declared}
    for name, values in by_arch.items():
        if name not in (*ARCHS, *KINDS):
            yield unknown(f"arch in {key}", name, dict.fromkeys((*ARCHS, *KINDS)))
        if not isinstance(values, tuple | list):
            yield f"{key} must be a tuple; one of a single item needs a comma"
        yield from (f"in {key}, {v!r} is no str" for v in values if not isinstance(v, str | Path))
