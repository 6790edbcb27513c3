"""Convolution's tensors and sizes, and the problems that every kernel is verified on."""

import itertools
import math
from dataclasses import replace

from gemmery.calls.conv import SETTINGS
from gemmery.calls.expressions import evaluate
from gemmery.calls.gemm_abi import ACTIVATIONS
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.signature import Scalar
from gemmery.operations.conv.problems import ADDENDS, ConvFormats
from gemmery.operations.conv.reference import baseline, reference, tolerance
from gemmery.operations.declared.checker import DeclaredChecker
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import Declared, declare_operation
from gemmery.operations.declared.signature import DeclaredSignature
from gemmery.operations.declared.tensors import Tensor
from gemmery.operations.pytorch import pytorch_name

_SIZES = ("batch", "height", "width", "in_channels", "out_channels", "kernel_h", "kernel_w")
# The sizes, and then the strides, paddings, dilations, groups and extra paddings.
_EDGE_CASES = (
    (2, 16, 16, 64, 64, 3, 3, 1, 1, 1, 1),  # round
    (3, 13, 19, 48, 48, 3, 3, 2, 1, 1, 2, 1, 1, 12),  # odd, in narrow groups
    (2, 23, 29, 3, 24, 7, 7, 2, 2, 3, 3),  # a stem
    (1, 9, 35, 3, 5, 3, 3, 1, 1, 1, 1),
    (2, 28, 42, 3, 40, 14, 14, 14, 14),  # patches
    (1, 1, 1, 1, 1, 1, 1),
    (5, 7, 9, 136, 264, 1, 1),
    (2, 9, 7, 77, 37, 2, 3, 1, 2, 0, 1, 2, 1),
    (1, 11, 11, 72, 24, 3, 3, 1, 1, 12, 12, 12, 12),  # Most taps read only padding.
    (2, 3, 2, 16, 8, 1, 2, 2, 3, 4, 5),  # So do most outputs.
    (1, 10, 17, 24, 16, 4, 2, 1, 1, 1, 0, 1, 1, 1, 1, 1),  # "same", with an even kernel
    (3, 8, 9, 240, 144, 3, 3, 1, 1, 1, 1, 1, 1, 3),  # wide groups
    (1, 9, 8, 72, 72, 3, 3, 2, 2, 1, 1, 1, 1, 3),
    (1, 6, 7, 38, 42, 3, 3, 1, 1, 1, 1, 1, 1, 2),
    (2, 6, 5, 15, 35, 3, 2, 1, 1, 1, 1, 1, 1, 5),
    (2, 15, 18, 96, 96, 7, 7, 1, 1, 3, 3, 1, 1, 96),  # depthwise
    (1, 17, 35, 58, 58, 5, 5, 2, 2, 2, 2, 1, 1, 58),
    (1, 9, 20, 8, 24, 3, 3, 1, 1, 2, 2, 2, 2, 8),
    (2, 13, 12, 72, 72, 3, 2, 1, 2, 9, 7, 9, 7, 72),
    (0, 5, 5, 8, 8, 3, 3),
)
_FUSIONS = (
    ("bias", "residual"), ("bias",), ("bias", "relu"), (), ("silu", "residual"), ("bias", "gelu"),
    ("bias", "relu", "residual"),
)  # fmt: skip


class _Signature(DeclaredSignature):
    """A problem's words say what is fused, as a linear layer's do: `:bias:relu:residual`."""

    def present(self, case: Case) -> list[Tensor]:
        return [each for each in self.tensors if not each.optional or each.name in case.fusion]

    def omissions(self, case: Case) -> list[Case]:
        return [replace(case, fusion=())] if case.fusion else []

    def scalars_of(self, case: Case) -> dict[str, float]:
        named = [ACTIVATIONS.index(word) for word in case.fusion if word not in ADDENDS]
        return {"activation": sum(named)} | dict(case.scalars)


class _Checker(DeclaredChecker):
    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        return [
            replace(self.signature.case(dtype, layout, *sizes), fusion=fusion)
            for sizes, fusion in zip(_EDGE_CASES, itertools.cycle(_FUSIONS))
        ]

    def is_exact(self, case: Case, init: str) -> bool:
        activation = ACTIVATIONS[int(self.signature.scalars_of(case)["activation"])]
        return init == "integers" and activation in ("none", "relu")


def _room(size: str, axis: str) -> str:
    """An expression for how far the window can move along an axis of the padded image."""
    padded = f"{size} + 2 * padding_{axis} + extra_{axis}"
    return f"{padded} - dilation_{axis} * (kernel_{axis} - 1) - 1"


_AXES = (("height", "h"), ("width", "w"))
_OUT = ("batch", *(f"({_room(*a)}) // stride_{a[1]} + 1" for a in _AXES), "out_channels")


def _flops(**sizes: int) -> int:
    outputs = math.prod(evaluate(extent, sizes) for extent in _OUT)
    taps = sizes["kernel_h"] * sizes["kernel_w"]
    return 2 * outputs * taps * sizes["in_channels"] // sizes["groups"]


def _declare() -> Declared:
    operation = declare_operation(
        name="conv",
        dtypes=("bf16", "fp16"),
        sizes=(*_SIZES, *SETTINGS),
        settings=SETTINGS,
        tensors=(
            Tensor("x", _SIZES[:4]),
            Tensor("weight", ("out_channels", "kernel_h", "kernel_w", "in_channels // groups")),
            Tensor("bias", ("out_channels",), optional=True),
            Tensor("residual", _OUT, optional=True),
            Tensor("out", _OUT, role="out"),
        ),
        scalars=(Scalar("activation", 0, "int32", others=(2, 3, 4, 1)),),
        restrictions=(
            "min(in_channels, kernel_h, kernel_w) > 0",
            "min(stride_h, stride_w, dilation_h, dilation_w) > 0",
            "min(padding_h, padding_w, extra_h, extra_w) >= 0",
            "groups > 0 and in_channels % groups == 0 and out_channels % groups == 0",
            *(f"{_room(*axis)} >= 0" for axis in _AXES),
        ),
        reference=PyTorch(reference) if pytorch_name() else reference,
        tolerance=tolerance,
        flops=_flops,
        baseline=PyTorch(baseline),
    )
    assert isinstance(operation, Declared)
    signature = _Signature(**vars(operation.signature))
    signature.problem_formats = ConvFormats()
    signature.size_defaults = {"kernel_h": 1, "kernel_w": 1, **SETTINGS}
    signature.setting_offset = 4 + 4 * len(SETTINGS)  # the activation's
    checker = operation._checker = _Checker(**vars(operation.checker))
    checker.signature = signature
    # Its tolerance is the GEMM's proven bound.
    checker.is_users, checker.distributions = False, Checker.distributions
    operation.source_digest = "conv"  # so that an edit to a family.py does not verify again
    return operation


CONV = _declare()
