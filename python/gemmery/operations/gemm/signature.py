"""A GEMM variant's operands and scalars, in the benchmark, in a call and in a header."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from gemmery.calls.gemm_abi import (
    ACTIVATIONS,
    MOST_PROJECTIONS,
    absent,
    gemm_arguments,
    scale_shapes,
    variant_arguments,
)
from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.signature import Call, Scalar, Signature, SizeSource
from gemmery.operations.gemm.fusion import Fusion
from gemmery.operations.gemm.shape_files import GemmFormats
from gemmery.operations.gemm.variant import Variant
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import bytes_of

# A sweep's settings for streamed input. A chunk counts tiles, so that any tile height fits.
CHUNK_TILES, CHUNKS = 8, 8
_ALPHA, _BETA = Scalar("alpha", 1, others=(-0.5, 0, 2)), Scalar("beta", 0, others=(1, 2, -0.5))
_OP_SCALE = Scalar("op_scale", 1, others=(0.5,))
# A functor that compares with a D, such as a clamp, may pass over a NaN in it.
_EXTREMES_OF_DS = ("large", "small", "inf")


def _scales(random: np.random.Generator, shape: Shape, exact: bool) -> Array:
    return random.choice((0.5, 2), shape) if exact else random.uniform(0.5, 1.5, shape)


def _words(name: str, values: Sequence[int]) -> Operand:
    return Operand(name, "int32", (len(values),), fill=lambda *_: np.array(values))


def _stacked(operand: Operand, count: int) -> Operand:
    return replace(operand, shape=(count, *operand.shape))


def _columns(view: View, first: int, count: int) -> View:
    if not view.shape[1]:  # an absent bias or residual
        return view
    address = view.address + bytes_of(view.dtype, first * view.strides[1])
    return view._replace(address=address, shape=(view.shape[0], count))


class GemmSignature(Signature):
    sizes = ("M", "N", "K")
    pins = MappingProxyType({"split_k": 1})

    def __init__(self, variant: Variant, is_plain: bool) -> None:
        self.variant = variant
        self.scalars = (_ALPHA, _BETA, *[_OP_SCALE] * any(op.has_scale for op in variant.ops))
        self.ordered = (0, variant.a_tensors)
        self.size_sources = (SizeSource(-1, -2), SizeSource(-1, -1), SizeSource(0, -1))
        if variant.batching == "batched":
            self.size_sources += (SizeSource(-1, 0),)
        if variant.layer:
            self.setting_offset = type(variant_arguments()).activation.offset
        is_linear = variant.layer == "linear" and not variant.scales
        self.most_projections = MOST_PROJECTIONS if is_linear else 1
        if is_linear:
            self.implementation = "gemmery::Projecting<Variant, Implementation>"
        if is_plain:
            self.exports_template = "composable_kernel.hpp.j2"
            self.entry_arguments = {
                **dict.fromkeys(("A", "B", "C"), ""),
                **dict.fromkeys(("lda", "ldb", "ldc"), "int32"),
                **dict.fromkeys(("alpha", "beta"), "fp32"),
            }

    def is_packed(self, case: Case) -> bool:
        """Whether the groups share one A and one C, which they do if only their rows differ."""
        alike = len({shape[1:] for shape in case.shapes}) == 1
        return self.variant.batching == "grouped" and alike and case.layout[0] == "r"

    def operands(self, case: Case) -> tuple[Operand, ...]:
        if self.variant.batching == "batched":
            return tuple(_stacked(each, case.batch) for each in self._of_one(case, case.extents))
        if self.is_packed(case):
            *inputs, output = (
                _stacked(each, len(case.shapes)) if each.name in ("B", "scales of B") else each
                for each in self._of_one(case, case.extents)
            )
            ends = list(itertools.accumulate(shape[0] for shape in case.shapes))
            return (*inputs, _words("ends", ends), output)
        listed = [each for shape in case.shapes for each in self._of_one(case, shape)]
        if self.variant.streamed:
            listed[-1:-1] = _words("signals", [1] * CHUNKS), _words("status", [0])
        return tuple(listed)

    def _of_one(self, case: Case, shape: Shape) -> list[Operand]:
        v, (m, n, k), layout = self.variant, shape, case.layout
        inputs, output = v.input_type(case.dtype), v.output_type(case.dtype)
        row_ds = v.op.row_ds if v.op else ()
        scales = zip("AB", v.scaling, scale_shapes(v.scales, m, n, k), strict=True)
        operands = [
            *[Operand("A", inputs, (m, k), layout[0] == "r")] * v.a_tensors,
            *[Operand("B", inputs, (k, n), layout[1] == "r", dense=bool(v.preshuffle))]
            * v.b_tensors,
            *(
                Operand("D", output, (1 if i in row_ds else m, n), extremes=_EXTREMES_OF_DS)
                for i in range(v.d_tensors)
            ),
            *(Operand(f"scales of {x}", "fp32", size, fill=_scales) for x, s, size in scales if s),
            Operand("C", output, (m, n), role="inout" if dict(case.scalars).get("beta") else "out"),
        ]
        if v.layer == "gated":
            # An infinite up times a gate that has underflowed is NaN only in some precisions.
            operands[2] = replace(operands[2], name="up", extremes=("large", "small", "nan"))
        fused = Operand("bias", output, (1, n)), Operand("residual", output, (m, n))
        operands[2:2] = [each for each in fused if each.name in case.fusion]
        return operands

    def call(self, case: Case, views: Sequence[View]) -> Call:
        scalars = self.scalars_of(case)
        if self.variant.layer:
            fusion, listed = Fusion.of(case.fusion), list(views)
            for position, is_present in ((2, fusion.bias), (3, fusion.residual)):
                if self.variant.layer == "linear" and not is_present:
                    listed.insert(position, absent(views[-1].dtype))
            if fusion.parts:
                listed = self._as_projections(listed, fusion)
            activation = ACTIVATIONS.index(fusion.activation)
            return listed, variant_arguments(**scalars, activation=activation)
        if not self.variant.streamed:
            arguments = variant_arguments if "op_scale" in scalars else gemm_arguments
            return views, arguments(**scalars)
        *inputs, signals, status, output = views
        return [*inputs, output], variant_arguments(
            **scalars,
            chunk_signals=signals.address,
            status=status.address,
            tiles_per_chunk_m=CHUNK_TILES,
            num_chunks=CHUNKS,
        )

    def _as_projections(self, views: Sequence[View], fusion: Fusion) -> list[View]:
        """One layer's operands cut into its parts. The widest is last, as `projections` has it."""
        x, weight, *others = views
        return [
            view
            for part in sorted(fusion.columns, key=lambda part: part[1])
            for view in (x, self.rows_of(weight, *part), *(_columns(o, *part) for o in others))
        ]

    def rows_of(self, weight: View, first: int, count: int) -> View:
        """The part of a layer's weight that gives those columns of the output."""
        return _columns(weight, first, count)

    @property
    def formats(self) -> GemmFormats:
        return GemmFormats(self.variant)

    def refusal(self, case: Case) -> str | None:
        if case.groups and self.variant.batching != "grouped":
            return "groups need the variant `batching: grouped`"
        if case.batch > 1 and self.variant.batching != "batched":
            return "a batch needs the variant `batching: batched`"
        if (parts := Fusion.of(case.fusion).parts) and len(parts) > self.most_projections:
            return "a layer with scales takes one projection at a time"
        if parts and sum(parts) != case.n:
            return f"the parts add up to {sum(parts)}, and N is {case.n}"
        n, k = self.variant.preshuffle or (1, 1)
        if any(shape[1] % n or shape[2] % k for shape in case.shapes):
            return f"a preshuffled B needs N to be a multiple of {n}, and K one of {k}"
        return None

    def headers(self) -> list[str]:
        if self.variant.layer:
            return ["common/projections.hpp", "ops/activations.hpp"]
        return ["common/variant.hpp", *dict.fromkeys(op.header for op in self.variant.ops)]

    def definition(self, dtype: str, layout: str) -> str:
        orders = ", ".join("true" if letter == "r" else "false" for letter in layout[:2])
        element = self.variant.input_type(dtype).capitalize()
        body = "".join(f"  {member};\n" for member in self.members(dtype))
        return f"struct Variant : gemmery::PlainGemm<gemmery::{element}, {orders}> {{\n{body}}};\n"

    def members(self, dtype: str) -> list[str]:
        """The members of the C++ `Variant` struct that differ from a plain GEMM's."""
        v, lines = self.variant, []
        if v.output_type(dtype) != dtype:
            lines.append(f"using Output = gemmery::{v.output_type(dtype).capitalize()}")
        ops = ("A", v.a_op, "As", v.a_tensors), ("B", v.b_op, "Bs", v.b_tensors)
        for slot, op, tensors, count in (*ops, ("", v.op, "Ds", v.d_tensors)):
            if op:
                lines.append(f"using Op{slot} = gemmery::ops::{op.name}")
                lines.append(f"static constexpr bool kHasOp{slot} = true")
                lines.append(f"static constexpr int k{tensors} = {count}")
        if v.layer:
            lines.append("using Op = gemmery::ops::Activation")
            lines.append(f"static constexpr int {'kBs' if v.layer == 'gated' else 'kDs'} = 2")
        constants = {
            "kLayer": v.layer and f"gemmery::k{v.layer.capitalize()}",
            "kBatching": v.batching and f"gemmery::k{v.batching.capitalize()}",
            "kScalingA": v.scaling[0] and f"gemmery::kBy{v.scaling[0].capitalize()}",
            "kScalingB": v.scaling[1] and f"gemmery::kBy{v.scaling[1].capitalize()}",
            "kPromotes": v.promotes(dtype) and "true",
            "kStreamed": v.streamed and "true",
            **dict(zip(("kShuffledN", "kShuffledK"), v.preshuffle, strict=False)),
        }
        return lines + [f"static constexpr auto {name} = {x}" for name, x in constants.items() if x]

    def traits(self, dtype: str) -> dict[str, object]:
        v = self.variant
        if not v.features(dtype):
            return {"kind": "gemm", "variant": {}}
        ops = {name: getattr(getattr(v, name), "name", "") for name in ("op", "a_op", "b_op")}
        counts = {name: getattr(v, name) for name in ("a_tensors", "b_tensors", "d_tensors")}
        types = {
            "output": v.output_type(dtype),
            "scales": v.scales,
            "accumulation": "fast" if v.fast_accumulation else "promoted",
        }
        if v.layer:
            kind, variant = "gemm_layer", dict[str, object](layer=v.layer, **types)
        else:
            form = {"batching": v.batching, "streamed": v.streamed, "preshuffle": v.preshuffle}
            kind, variant = "gemm_variant", form | types | ops | counts
        traits = {"kind": kind, "dtype": v.input_type(dtype), "variant": variant}
        return traits | {"projections": self.most_projections} if v.layer else dict(traits)
