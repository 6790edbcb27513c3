"""GEMM as an operation: which variants exist, how they are named, and their parts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gemmery.archs import Arch
from gemmery.calls.gemm_abi import ACTIVATIONS, SCALINGS
from gemmery.contracts.cases import Case
from gemmery.contracts.operation import Baseline, Operation
from gemmery.contracts.ops import Op
from gemmery.contracts.parameters import Parameter, Value
from gemmery.errors import InputError
from gemmery.operations.gemm.baselines import BASELINES
from gemmery.operations.gemm.baselines.layers import layer_baselines
from gemmery.operations.gemm.checker import GemmChecker
from gemmery.operations.gemm.fusion import LAYERS
from gemmery.operations.gemm.signature import GemmSignature
from gemmery.operations.gemm.variant import FP8, PRESHUFFLES, Variant
from gemmery.runtime.dtypes import bytes_of

MOST_TENSORS = 4
_WITH_GROUPS = ("multi_d", "preshuffle", "fp8")


@dataclass(frozen=True)
class Gemm(Variant, Operation):
    dtypes = ("fp16", "bf16", *FP8)
    layouts = ("rcr", "rrr", "crr", "ccr")
    # Composable Kernel's layouts may have a fourth letter, for the Ds.
    synonyms = (*((v, k) for k, v in FP8.items()), *((f"{each}r", each) for each in layouts))
    source_files = ("operations/gemm/*.py", "calls/gemm_abi.py", "calls/preshuffle.py")

    def __post_init__(self) -> None:
        size = "x".join(map(str, self.preshuffle))
        object.__setattr__(self, "name", "gemm" + self._suffix(size))
        digests = (op.source_digest for op in self.ops)
        object.__setattr__(self, "source_digest", " ".join(("gemm", *digests)))

    @property
    def signature(self) -> GemmSignature:
        return GemmSignature(self, is_plain=self.name == "gemm")

    @property
    def checker(self) -> GemmChecker:
        return GemmChecker(self.signature)

    @property
    def baselines(self) -> Mapping[str, Baseline]:
        if self.layer:
            return layer_baselines(self)
        return BASELINES if self.name in ("gemm", "gemm_streamed") else {}

    def flops(self, case: Case) -> int:
        weights = self.b_tensors if self.layer else 1
        return sum(2 * weights * math.prod(shape) for shape in case.shapes)

    def bytes_moved(self, case: Case) -> int:
        """The operands' bytes, without the B of an empty group, which is never read."""
        unread = sum(n * k for m, n, k in case.shapes if m == 0)
        return super().bytes_moved(case) - bytes_of(self.input_type(case.dtype), unread)

    def advice_on(self, word: str) -> str | None:
        if re.fullmatch("[rc][rc]c", word):
            return (
                "has a column-major C, and C is always row-major; swap A and B to "
                "compute its transpose"
            )
        return None

    def needs_general_kernel(self, dtype: str) -> bool:
        return self.features(dtype) <= set(LAYERS)

    @property
    def variant_values(self) -> Mapping[str, Value]:  # type: ignore[override]
        ops = {"op": self.op, "a_op": self.a_op, "b_op": self.b_op}
        return {
            "layer": self.layer or "none",
            "batching": self.batching or "none",
            "streamed": self.streamed,
            "preshuffle": "x".join(map(str, self.preshuffle)) or "none",
            **{key: op.name.lower() if op else "none" for key, op in ops.items()},
            "a_tensors": self.a_tensors,
            "b_tensors": self.b_tensors,
            "d_tensors": self.d_tensors,
            "output": self.output or "same",
            "scales": self.scales or "none",
            "accumulation": "fast" if self.fast_accumulation else "promoted",
        }

    def variant_parameters(self, ops: Mapping[str, Op]) -> tuple[Parameter, ...]:
        return (
            Parameter("layer", "none", ("none", *LAYERS)),
            Parameter("batching", "none", ("none", "batched", "grouped")),
            Parameter("streamed", False, (False, True)),
            Parameter("preshuffle", "none", ("none", *PRESHUFFLES)),
            *(Parameter(name, "none", ("none", *ops)) for name in ("op", "a_op", "b_op")),
            *(Parameter(f"{x}_tensors", 1, most=MOST_TENSORS) for x in "ab"),
            Parameter("d_tensors", "auto", ("auto", *map(str, range(MOST_TENSORS + 1)))),
            Parameter("output", "same", ("same", "fp16", "bf16", "fp32")),
            Parameter("scales", "none", ("none", *filter(None, SCALINGS))),
            Parameter("accumulation", "promoted", ("promoted", "fast")),
        )

    def variant(self, values: Mapping[str, Value], arch: Arch, ops: Mapping[str, Op]) -> Self:
        given: dict[str, Any] = {k: "" if v in ("none", "same") else v for k, v in values.items()}
        op, a_op, b_op = (ops.get(given[name]) for name in ("op", "a_op", "b_op"))
        counts = given["a_tensors"], given["b_tensors"]
        if a_op or b_op or max(counts) > 1:
            op, a_op, b_op = (each or ops["passthrough"] for each in (op, a_op, b_op))
        if given["d_tensors"] != "auto":
            ds = int(given["d_tensors"])
        elif op and op.name != "PassThrough":
            ds = next((n for n in (2, *range(MOST_TENSORS + 1)) if op.takes(1 + n)), 2)
        else:
            ds = 0
        if ds and not op:
            raise InputError("d_tensors needs an op that takes them")
        for each, inputs in ((op, 1 + ds), (a_op, counts[0]), (b_op, counts[1])):
            if each and not each.takes(inputs):
                raise InputError(f"the op {each.name} does not take {inputs} inputs")
        if layer := given["layer"]:
            if op:
                raise InputError("a layer takes its bias and activation from each call, so no op")
            counts = 1, 2 if layer == "gated" else 1
        activations = (ops[name.replace("_", "")] for name in ACTIVATIONS[1:] if layer)
        variant = type(self)(
            given["batching"], given["streamed"],
            tuple(int(side) for side in given["preshuffle"].split("x") if side),
            op, a_op, b_op, *counts, ds, given["output"], given["scales"],
            given["accumulation"] == "fast", "fnuz" if arch.fp8 == "fnuz" else "",
            layer, tuple(activations),
        )  # fmt: skip
        object.__setattr__(variant, "source_digest", self.source_digest + variant.source_digest)
        return variant

    def refusal(self, dtype: str, layout: str) -> str | None:
        features = self.features(dtype)
        pairs = [{"linear", "fp8"}, *({"grouped", other} for other in _WITH_GROUPS)]
        if len(features) > 1 and features not in pairs:
            return (
                f"{' with '.join(sorted(features))} does not exist; only grouped composes, "
                f"with one of {', '.join(_WITH_GROUPS)}; and linear, with fp8"
            )
        if layout != "rcr" and (only_rcr := features & {"fp8", "preshuffle", "gated"}):
            return f"{min(only_rcr)} takes only the layout rcr, not {layout}"
        if self.layer and self.output == "fp32":
            return "a layer's output has 16 bits"
        if dtype not in FP8 and (self.scales or self.fast_accumulation):
            return f"scales and accumulation are for fp8 and bf8, not {dtype}"
        if dtype not in FP8 and self.output and (not self.op or self.output not in ("fp32", dtype)):
            return f"with {dtype} inputs, output can be set only to fp32, and only with an op"
        if self.fast_accumulation and "block" in self.scaling:
            return "block scales need accumulation: promoted"
        return None

    def _suffix(self, preshuffle_size: str = "") -> str:
        words = []
        if self.a_op and self.b_op and self.op:
            counts = f"a{self.a_tensors}_b{self.b_tensors}_d{self.d_tensors}"
            words += ["multiabd", counts, self.a_op.name, self.b_op.name, self.op.name]
        elif self.op:
            words += ["multid", self.op.name, f"d{self.d_tensors}"]
        present = {
            self.layer: self.layer,
            f"preshuffle{preshuffle_size}": self.preshuffle,
            self.batching: self.batching,
            "streamed": self.streamed,
            f"scales_{self.scales}": self.scales,
            "fast": self.fast_accumulation,
            f"to_{self.output}": self.output,
        }
        words += [word for word, is_present in present.items() if is_present]
        return "".join(f"_{word}" for word in words)

    def kernel_name(self, dtype: str, layout: str, spelled: str) -> str:
        """A name in Composable Kernel's form, where a layout's fourth letter is the Ds' order."""
        return f"gemm_{dtype}_{layout}{'r' if self.op else ''}_{spelled}{self._suffix()}"


GEMM = Gemm()
