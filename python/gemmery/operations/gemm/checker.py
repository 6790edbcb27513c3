"""How close to the reference a GEMM must come, and the small problems that it is tried on."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from gemmery.calls.gemm_abi import SCALE_BLOCK
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import NEGATIVE, POSITIVE, SMALLEST, Distribution
from gemmery.contracts.operands import Operand
from gemmery.contracts.ops import Op
from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.gemm.fusion import Fusion, fusions_of
from gemmery.operations.gemm.products import products
from gemmery.operations.gemm.reference import Reference
from gemmery.operations.gemm.signature import GemmSignature
from gemmery.operations.gemm.variant import FP8
from gemmery.runtime.abi import View

_EDGE_SHAPES = (
    (128, 256, 256), (130, 77, 203), (1, 8, 8), (37, 264, 136), (200, 288, 384), (8, 64, 1096),
    (257, 1, 65), (2, 520, 7), (63, 16, 1), (520, 16, 16), (65, 103, 64), (16, 128, 520),
    (264, 200, 8), (7, 257, 128), (64, 2, 103), (0, 8, 8), (8, 0, 8), (9, 8, 0),
)  # fmt: skip
# M, K and what is fused. Each part but the last is whole tiles of a packed weight.
_PROJECTIONS = (
    (3, 384, Fusion(bias=True, parts=(128, 64, 72))),
    (16, 128, Fusion(activation="relu", residual=True, parts=(64, 192, 64, 8))),
)
_PACKED_GROUPS = tuple((m, 288, 384) for m in (0, 136, 0, 7, 300, 0))
_EXACT = ("none", "relu")  # the activations that keep integers
_LISTED_GROUPS = ((136, 64, 128), (0, 32, 128), (8, 288, 384), (256, 256, 256))
# Only a bare product is sure to hold these, since an op may square its input.
_OF_A_BARE_PRODUCT = (
    Distribution("values near 128", offset=128, together=False),
    Distribution("values near the most that the type holds", 2.0**110, together=False),
)


class GemmChecker(Checker):
    def __init__(self, signature: GemmSignature) -> None:
        self._signature, self._variant = signature, signature.variant
        self.distributions = (POSITIVE, NEGATIVE, replace(SMALLEST, together=False))
        if not self._variant.features("bf16") and not self._variant.scales:
            self.distributions += _OF_A_BARE_PRODUCT

    def _reference(self, device: Device, case: Case) -> Reference:
        scalars = self._signature.scalars_of(case)
        return Reference(self._variant, device, scalars, self._activation(case))

    def _activation(self, case: Case) -> Op | None:
        return self._variant.activation_named(Fusion.of(case.fusion).activation)

    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        for product in products(self._signature, case, inputs, expected):
            self._reference(device, case).write(product)

    def audit(
        self, device: Device, case: Case, inputs: Sequence[View], scratch: Sequence[View]
    ) -> None:
        if (reference := self._reference(device, case)).on_device:
            *_, last = products(self._signature, case, inputs, scratch)
            reference.audit(last)

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        cases = [self._signature.case(dtype, layout, *shape) for shape in _EDGE_SHAPES]
        if self._variant.batching == "batched":
            cases = [replace(case, batch=3) for case in cases]
        if self._variant.batching == "grouped":
            cases[2:2] = [
                replace(cases[0], extents=(sum(m for m, _, _ in groups), 288, 384), groups=groups)
                for groups in (_PACKED_GROUPS, _LISTED_GROUPS)
            ]
        if self._variant.layer:
            # The empty shapes come last, and the fusions that they get are tried on others too.
            fusions = fusions_of(self._variant.layer)
            paired = zip([*cases, *cases[:6]], itertools.cycle(fusions))
            cases = [replace(case, fusion=fusion.words) for case, fusion in paired]
            cases += self.projection_cases(dtype, layout)
        return [case for case in cases if not self._signature.refusal(case)]

    def projection_cases(self, dtype: str, layout: str) -> list[Case]:
        """Small problems of several projections, if the variant takes those."""
        return [
            replace(self._signature.case(dtype, layout, m, sum(each.parts), k), fusion=each.words)
            for m, k, each in _PROJECTIONS
            if len(each.parts) <= self._signature.most_projections
        ]

    @property
    def _op_inputs(self) -> list[tuple[Op, int]]:
        v = self._variant
        counts = v.a_tensors, v.b_tensors, 1 + v.d_tensors
        return [(op, n) for op, n in zip((v.a_op, v.b_op, v.op), counts, strict=True) if op]

    def is_exact(self, case: Case, init: str) -> bool:
        """Whether the result is exact. With an op, that needs integers and default scalars."""
        if self._variant.layer == "gated" or Fusion.of(case.fusion).activation not in _EXACT:
            return False
        if init == "identity":
            return not (self._variant.op or self._variant.scales or case.fusion)
        if init != "integers" or (case.scalars and self._variant.op):
            return False
        return all(op.keeps_integers(inputs) for op, inputs in self._op_inputs)

    def tolerance(self, case: Case, output: Operand) -> Tolerance:
        """One rounding to the output type, plus the error of summing, as the ops magnify it.

        Tensor cores truncate, so each of the K / 16 additions may lose a last place in the same
        direction, of a sum that stays within about four times its typical size, sqrt(K). For fp8,
        NVIDIA's keep only 13 bits, and add 32 products at a time, until the sum is promoted.
        """
        v, k = self._variant, max(case.k, 1)
        error = 2**-23 * (k / 4 + 64) * math.sqrt(k)
        if case.dtype in FP8:
            unpromoted = k if v.fast_accumulation else SCALE_BLOCK
            error += 2**-13 * (unpromoted / 8 + 32) * math.sqrt(k)
        size = math.prod(1.5 for scaling in v.scaling if scaling)
        size *= max(abs(self._signature.scalars_of(case)["alpha"]), 1)
        on_inputs = self._op_inputs[:-1] if v.multi_abd else []
        size *= math.prod(op.typical_size(inputs) for op, inputs in on_inputs)
        if any(inputs > 2 or not op.keeps_integers(inputs) for op, inputs in on_inputs):
            # In fp32, such an op may round a rare element of A or B the other way.
            error += 32 * Tolerance.one_rounding(case.dtype).relative
        error *= size
        if v.op:
            error *= v.op.gain(1 + v.d_tensors, 8 * size * math.sqrt(k))
        if activation := self._activation(case):
            error *= activation.gain(1, 8 * size * math.sqrt(k))
        if v.layer == "gated":
            # Each product's error is multiplied by the other product, which has the same bound.
            error *= 2 * 4 * size * math.sqrt(k)
        evaluation = 2**-21 if v.op or v.scales or v.layer else 0
        return Tolerance.one_rounding(output.dtype, evaluation, error)
