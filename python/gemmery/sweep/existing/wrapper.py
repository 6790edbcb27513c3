"""What the templates need in order to wrap a user's unchanged sources."""

import functools
import itertools
import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.families import Point
from gemmery.runtime.dtypes import DTYPES
from gemmery.runtime.libtorch import VERSION_MARK
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.dtypes import cpp_type
from gemmery.sweep.existing.extension import Extension
from gemmery.sweep.existing.geometry import Geometry
from gemmery.sweep.existing.macros import Macro
from gemmery.sweep.existing.set_up import SetUp
from gemmery.sweep.existing.sources import Source, holder_of
from gemmery.sweep.existing.specializations import Sizes, Specialization, Specializer
from gemmery.sweep.existing.triton_entry import TritonEntry
from gemmery.sweep.existing.values import NUM_SMS
from gemmery.sweep.expressions import Expression
from gemmery.toolchains.triton.compiler import DRAFT

_C_TYPES = {"fp32": "float", "fp64": "double", "int32": "int", "int64": "long"}
VIEW_MARK = "gemmery view: "  # starts a library's note on an argument that is read as another type
_USUAL_SIZE = 1024  # stands in for a size if the sweep has no problems
_LIKELY_SIZES, _SAMPLES = [odd << shift for odd in (1, 3, 5, 77) for shift in range(13)], 200


@dataclass(frozen=True)
class Wrapper:
    """The values from a kernel block that the wrapping template needs."""

    arch: Arch
    sources: Sequence[Source]
    entry: str
    sweep_path: str
    is_declared: bool  # False if the kernel implements a built-in operation
    sizes: Sequence[str]
    arguments: Sequence[Argument]
    macros: Sequence[Macro]
    restrictions: Sequence[Expression]  # the restrictions on sizes, checked at each call
    alignment: int
    geometry: Geometry
    success: str  # which of a host function's results mean that it worked
    only_for_source: Sequence[Macro]
    of_the_call: Sequence[str]  # the names in use that are neither sizes nor parameters
    set_up: SetUp | None = None
    extension: Extension | None = None
    triton: TritonEntry | None = None
    problems: Sequence[Sizes] = ()  # Triton specializes the kernel for these

    @property
    def sweep_file(self) -> str:
        """The file's name, for the compiler's messages."""
        return re.sub(r"[^\w. -]", "_", Path(self.sweep_path).name, flags=re.ASCII)

    @functools.cached_property
    def main(self) -> Source:
        """The source that is compiled together with the wrapper."""
        return holder_of(self.entry, self.sources)

    @property
    def is_c(self) -> bool:
        return self.main.path.suffix == ".c" and self.arch.kind == "cpu"

    @property
    def parts(self) -> list[Source]:
        """The sources that are compiled on their own."""
        return [each for each in self.sources if each != self.main and not each.is_header]

    @property
    def is_host_only(self) -> bool:
        """Whether the wrapper and its source can skip the slow passes for the GPU."""
        if any(each.reduce or each.symbol for each in self.arguments):
            return False
        is_plain = (self.parts or self.extension) and not (
            self.geometry.grid or self.main.is_header
        )
        return bool(self.triton or (is_plain and self.main.language(self.arch) == "host"))

    @property
    def joined(self) -> list[Source]:
        """The GPU's sources. The first takes in the rest if their device code is connected."""
        found = [each for each in (self.main, *self.parts) if each.language(self.arch) == "gpu"]
        return found if len(found) > 1 else []

    @property
    def set_up_paths(self) -> list[Path]:
        """The source after which the set-up function can be called, if there is one."""
        if not self.set_up:
            return []
        return [(self.set_up.source if self.set_up.source in self.parts else self.main).path]

    @property
    def is_set_up_c(self) -> bool:
        parts = (each for each in self.parts if each.path in self.set_up_paths)
        return next((each.language(self.arch) == "c" for each in parts), self.is_c)

    @property
    def always_takes_turns(self) -> bool:
        """On the cpu, an extension expects Python's lock, and a set-up function has state."""
        has_state = self.arch.kind == "cpu" and bool(self.takes_tensors or self.set_up)
        return has_state or any(each.symbol for each in self.arguments)

    @property
    def takes_tensors(self) -> bool:
        return bool(self.extension) and not (self.geometry.grid or self.is_c)

    @property
    def takes_default_stream(self) -> bool:
        """Whether the entry is a GPU launcher that is not told which stream to use."""
        is_told = self.takes_tensors or any(each.role == "stream" for each in self.arguments)
        return self.arch.kind != "cpu" and not (self.geometry.grid or is_told)

    @property
    def needs_per_thread_stream(self) -> bool:
        """Whether the entry, or a set-up function that runs in each call, takes no stream."""
        roles = {each.role for each in self.set_up.arguments} if self.set_up else set()
        is_untold = self.arch.kind != "cpu" and bool(roles) and "stream" not in roles
        return self.takes_default_stream or is_untold

    def with_type(self, function: str, dtype: str) -> str:
        """Replace the word `dtype` in a function's template arguments."""
        if any(macro.name == "dtype" for macro in self.macros):
            return function
        name, bracket, rest = function.partition("<")
        return name + bracket + re.sub(r"\bdtype\b", cpp_type(dtype, self.arch)[0], rest)

    def header_for(self, dtype: str) -> str:
        """The header that `with_type` needs, if any."""
        is_used = self.with_type(self.entry, dtype) != self.entry
        return cpp_type(dtype, self.arch)[1] * is_used

    @property
    def origin(self) -> str:
        return f"{self.sweep_file} kernel.entry"

    @property
    def passed(self) -> list[Argument]:
        return [each for each in self.arguments if each.role != "constant" and not each.is_returned]

    def strided_axes(self, tensor: Argument) -> int:
        """Return a bit for each axis of a tensor whose stride the entry takes."""
        if tensor.is_strided:
            return (1 << len(tensor.shape)) - 1
        return sum({1 << each.axis for each in self.arguments if each.tensor is tensor})

    def given_names(self, layout: str) -> str:
        """List the built-in operation's arguments that the entry takes, perhaps as strides."""
        names = [each.name for each in self.arguments if each.role == "given"]
        names += [a.tensor.stride_in_cpp(a.axis, layout) for a in self.arguments if a.tensor]
        return " ".join(names)

    def c_parameters(self, arguments: Sequence[Argument]) -> list[str]:
        """The types that the C++ wrapper passes to a C function, for the C compiler to convert."""
        return ["long" if each.is_computed else _c_type(each) for each in arguments]

    @property
    def declared_c_types(self) -> list[str]:
        """The types to assume for a C entry if its own are unknown, as in an exported source."""
        return [*map(_c_type, self.passed)]

    @functools.cached_property
    def _code(self) -> str:
        return "\n".join(source.code for source in self.sources)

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
        constants["dtype"] = point["dtype"]
        return {
            "wrapping": self,
            "macros": {macro.name: point[macro.key] for macro in self.macros if not macro.flags},
            "integer": lambda expression: expression.in_cpp(constants),
            "dtypes": DTYPES,
            "view_mark": VIEW_MARK,
            "version_mark": VERSION_MARK,
            **(self._triton_values(self.triton, point, constants) if self.triton else {}),
        }

    def _triton_values(
        self, triton: TritonEntry, point: Point, constants: Mapping[str, object]
    ) -> Mapping[str, object]:
        def grid_of(each: Specialization) -> list[str]:
            extents = [
                extent.in_cpp({**each.constants, **constants}) for extent in self.geometry.grid
            ]
            return [*extents, "1", "1"][:3]

        def is_allowed(sizes: Sizes) -> bool:
            return all(each.value({**point, **sizes}) for each in self.restrictions)

        problems = self.problems or [dict.fromkeys(self.sizes, _USUAL_SIZE)]
        problems = [{**sizes, **call} for sizes in problems for call in self._sample_calls()]
        problems = [*filter(is_allowed, problems)] or problems[:1]
        specializations = Specializer(triton, point, constants).specializations(problems)
        order = json.dumps([each.order for each in specializations])
        return {
            "specializations": specializations,
            "grid_of": grid_of,
            "order": f"{triton.process.description.identity} {order}{DRAFT * triton.has_drafts}",
        }

    def _sample_calls(self) -> list[dict[str, int]]:
        """Values for what only a call knows, with each choice of optional tensors."""
        flags = [each.given_flag for each in self.arguments if each.is_optional]
        sms = {NUM_SMS: self.arch.usual_sms} if NUM_SMS in self.of_the_call else {}
        choices = itertools.product((1, 0), repeat=len(flags))
        return [sms | dict(zip(flags, choice, strict=True)) for choice in choices]

    def sizes_taken(self, point: Point) -> int:
        """Count the problems, of a fixed random sample, that the restrictions allow at a point."""
        tuned = [each for each in self.restrictions if not each.names <= set(self.sizes)]
        if not tuned:
            return _SAMPLES
        pick = random.Random(0).choice
        samples = ({size: pick(_LIKELY_SIZES) for size in self.sizes} for _ in range(_SAMPLES))
        point = {**point, **dict.fromkeys(self.of_the_call, self.arch.usual_sms)}
        return sum(all(each.value({**point, **sizes}) for each in tuned) for sizes in samples)

    def dynamic_shared_bytes(self, point: Point) -> int:
        """The dynamic shared memory to report, or 0 if it depends on the problem's sizes."""
        stated = self.geometry.shared_bytes
        return stated.value(point) if stated and stated.names <= point.keys() else 0


def _c_type(argument: Argument) -> str:
    if argument.is_pointer:
        return "void*"
    return "unsigned " * argument.is_uint64 + _C_TYPES[argument.dtype]
