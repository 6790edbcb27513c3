"""The contract that a kernel family meets, and the loading of one from its folder."""

import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gemmery.errors import InputError, unknown
from gemmery.operations.operation import Operation

Value = int | bool | str
Point = Mapping[str, Any]  # dtype, layout and the compile-time parameters
Options = Mapping[str, Value]  # the run-time parameters


@dataclass(frozen=True)
class Parameter:
    """One of `choices` where there are any; else a positive whole number, or one of `words`."""

    name: str
    default: Value | None = None
    choices: tuple[Value, ...] = ()
    words: tuple[str, ...] = ()
    most: int | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """A folder's `family.py` defines one as FAMILY, beside its `kernel.hpp.j2`.

    A rule returns why a point is illegal, or None. Its arguments name what it looks at: any
    parameters, `dtype`, `layout` and `arch`, or `**point`. Expansion calls it as soon as those are
    fixed, and so rejects whole branches of a space at once.
    """

    operation: Operation
    archs: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    spell: Callable[[Point], str]  # the name, after operation, dtype and layout
    rules: tuple[Callable[..., str | None], ...] = ()
    options: tuple[Parameter, ...] = ()  # defaults must match the C++ side's
    resolve: Callable[[Point], Point] = dict  # replaces words by the numbers that they stand for
    template_values: Callable[[Point], Mapping[str, object]] = lambda point: {}
    dynamic_shared_bytes: Callable[[Point], int] = lambda point: 0
    essential_options: Callable[[Options], Options] = dict  # drops those that have no effect
    repeatable: Callable[[Mapping[str, str]], bool] = lambda options: True
    general: bool = False  # with no options set, its kernels take every shape and alignment
    folder: Path = field(default_factory=Path)  # set on loading

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def template(self) -> Path:
        return self.folder / "kernel.hpp.j2"

    def is_repeatable(self, spelled: str) -> bool:
        """Whether these options give the same bits on every run."""
        return self.repeatable(dict(option.split("=") for option in spelled.split()))

    def spell_options(self, options: Options) -> str:
        """The text that the C ABI takes. Equivalent settings are spelled alike."""
        defaults = {option.name: option.default for option in self.options}
        return " ".join(
            f"{name}={int(value) if isinstance(value, bool) else value}"
            for name, value in self.essential_options(options).items()
            if value != defaults.get(name)
        )


class Families:
    """The families in a list of `kernels` folders, loaded when first named."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._files = {
            file.parent.name: file for root in reversed(roots) for file in root.glob("*/family.py")
        }
        self._loaded: dict[str, Family] = {}

    def named(self, name: str) -> Family:
        if name not in self._files:
            raise InputError(unknown("family", name, sorted(self._files)))
        if name not in self._loaded:
            self._loaded[name] = _load(self._files[name])
        return self._loaded[name]


def _load(file: Path) -> Family:
    # Executed from source: cached bytecode would miss an edit that keeps the size and the time.
    module = types.ModuleType(f"gemmery_family_{file.parent.name}")
    sys.modules[module.__name__] = module
    try:
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(
            f"{file}: {''.join(traceback.format_exception(error, limit=-1))}"
        ) from None
    family = getattr(module, "FAMILY", None)
    if not isinstance(family, Family):
        raise InputError(f"{file} must define FAMILY = Family(...)")
    return replace(family, folder=file.parent)
