"""The family whose template wraps a user's unchanged source file."""

import functools
import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.families import Family, Point
from gemmery.runtime.dtypes import DTYPES
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.macros import Macro
from gemmery.sweep.existing.specializations import Sizes, Specialization, Specializer
from gemmery.sweep.existing.triton_entry import TritonEntry
from gemmery.sweep.expressions import Expression

_C_TYPES = {"fp32": "float", "fp64": "double", "int32": "int", "int64": "long"}
VIEW_MARK = "gemmery view: "  # starts a library's note on an argument that is read as another type
_COMMENT_OR_STRING = re.compile(r'//(?:\\\n|.)*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|\'\\?.\'')
_USUAL_SIZE = 1024  # stands in for a size if the sweep has no problems
_LIKELY_SIZES, _SAMPLES = [odd << shift for odd in (1, 3, 5, 77) for shift in range(13)], 200


def without_comments(code: str) -> str:
    """Remove comments and string literals. A _Pragma's string stays, since it may use macros."""
    return _COMMENT_OR_STRING.sub(
        lambda found: found[0] if code.endswith("_Pragma(", 0, found.start()) else " ", code
    )


@dataclass(frozen=True, eq=False)
class ExistingFamily(Family):
    """The family of a kernel block. Its folder is the one that holds the source."""

    given_name: str = ""
    is_c: bool = False
    sizes_taken: Callable[[Point], int] = lambda point: 0
    sweep_file: str = ""
    macros: Sequence[Macro] = ()
    only_for_source: Sequence[Macro] = ()  # the parameters that no expression in the sweep uses

    def reach(self, point: Point) -> int:
        return self.sizes_taken(point)

    @property
    def name(self) -> str:
        return self.given_name

    @property
    def template(self) -> Path:
        return Path("existing_c.hpp.j2" if self.is_c else "existing.hpp.j2")


@dataclass(frozen=True)
class Wrapper:
    """The values from a kernel block that the wrapping template needs."""

    source: Path
    entry: str
    sweep_file: str  # the file's name, for the compiler's messages
    is_declared: bool  # False if the kernel implements a built-in operation
    sizes: Sequence[str]
    arguments: Sequence[Argument]
    macros: Sequence[Macro]
    restrictions: Sequence[Expression]  # the restrictions on sizes, checked at each call
    alignment: int
    grid: Sequence[Expression]  # none for a host function
    block: Sequence[Expression]
    shared_bytes: Expression | None
    is_c: bool  # the source is compiled separately, as C
    takes_default_stream: bool  # the entry is a GPU launcher with no stream parameter
    success: str  # which of a host function's results mean that it worked
    only_for_source: Sequence[Macro]
    triton: TritonEntry | None = None
    problems: Sequence[Sizes] = ()  # Triton specializes the kernel for these

    @property
    def origin(self) -> str:
        return f"{self.sweep_file} kernel.entry"

    @property
    def passed(self) -> list[Argument]:
        return [each for each in self.arguments if each.role != "constant"]

    def strided_axes(self, tensor: Argument) -> int:
        """Return a bit for each axis of a tensor whose stride the entry takes."""
        return sum({1 << each.axis for each in self.arguments if each.tensor is tensor})

    def given_names(self, layout: str) -> str:
        """List the built-in operation's arguments that the entry takes, perhaps as strides."""
        names = [each.name for each in self.arguments if each.role == "given"]
        names += [a.tensor.stride_in_cpp(a.axis, layout) for a in self.arguments if a.tensor]
        return " ".join(names)

    @property
    def c_parameters(self) -> list[str]:
        """The types that the C++ wrapper passes to a C entry, for the C compiler to convert."""
        declared = zip(self.passed, self.declared_c_types, strict=True)
        return ["long" if each.is_computed else c_type for each, c_type in declared]

    @property
    def declared_c_types(self) -> list[str]:
        """The types to assume for a C entry if its own are unknown, as in an exported source."""
        return [
            "void*" if a.is_pointer else "unsigned " * a.is_uint64 + _C_TYPES[a.dtype]
            for a in self.passed
        ]

    @functools.cached_property
    def _code(self) -> str:
        return without_comments(self.source.read_text(errors="replace"))

    @functools.cached_property
    def unnamed_in_source(self) -> list[str]:
        words = set(re.findall(r"\w+", self._code))
        return [macro.name for macro in self.only_for_source if macro.name not in words]

    @functools.cached_property
    def undefined_at_the_end(self) -> set[str]:
        """The parameters that the source #undefs only after its last use of them."""
        code = re.sub(r"#\s*if(?:ndef|\s*!\s*defined)\W+(\w+)\W+define\s+\1\b", "", self._code)
        undefined = re.findall(r"#\s*undef\s+(\w+)", code)
        return {
            name
            for name in {macro.name for macro in self.macros} & set(undefined)
            if not re.search(rf"#\s*define\s+{name}\b|#\s*undef\s+{name}\b[\s\S]*\b{name}\b", code)
        }

    @functools.cached_property
    def template_parameters(self) -> set[str]:
        """The names that a macro would break, such as BLOCK in `template <int BLOCK>`."""
        text = self._code
        declared = " ".join(re.findall(r"\btemplate\s*<([^{;]*?)>", text))
        return {
            name
            for name in re.findall(r"\w+", self.entry.partition("<")[2])
            # If the source never names it, the template lies in a file that it includes.
            if re.search(rf"\w\s+{name}\b", declared) or not re.search(rf"\b{name}\b", text)
        }

    def template_values(self, point: Point) -> Mapping[str, object]:
        constants = {macro.key: point[macro.key] for macro in self.macros}
        return {
            "wrapping": self,
            "macros": {macro.name: point[macro.key] for macro in self.macros},
            "integer": lambda expression: expression.in_cpp(constants),
            "dtypes": DTYPES,
            "view_mark": VIEW_MARK,
            **(self._triton_values(self.triton, point, constants) if self.triton else {}),
        }

    def _triton_values(
        self, triton: TritonEntry, point: Point, constants: Mapping[str, object]
    ) -> Mapping[str, object]:
        def grid_of(each: Specialization) -> list[str]:
            extents = [extent.in_cpp({**each.constants, **constants}) for extent in self.grid]
            return [*extents, "1", "1"][:3]

        def is_allowed(sizes: Sizes) -> bool:
            return all(each.value({**point, **sizes}) for each in self.restrictions)

        problems = self.problems or [dict.fromkeys(self.sizes, _USUAL_SIZE)]
        problems = [*filter(is_allowed, problems)] or problems[:1]
        specializations = Specializer(triton, point, constants).specializations(problems)
        order = json.dumps([each.order for each in specializations])
        return {
            "specializations": specializations,
            "grid_of": grid_of,
            "order": f"{triton.process.description.identity} {order}",
        }

    def sizes_taken(self, point: Point) -> int:
        """Count the problems, of a fixed random sample, that the restrictions allow at a point."""
        tuned = [each for each in self.restrictions if not each.names <= set(self.sizes)]
        if not tuned:
            return _SAMPLES
        pick = random.Random(0).choice
        samples = ({size: pick(_LIKELY_SIZES) for size in self.sizes} for _ in range(_SAMPLES))
        return sum(all(each.value({**point, **sizes}) for each in tuned) for sizes in samples)

    def dynamic_shared_bytes(self, point: Point) -> int:
        """The dynamic shared memory to report, or 0 if it depends on the problem's sizes."""
        known = self.shared_bytes and self.shared_bytes.names.isdisjoint(self.sizes)
        return self.shared_bytes.value(point) if self.shared_bytes and known else 0
