"""The variants of a mixture of experts, each with its tensors, its check and its baseline."""

import functools

from gemmery.calls.experts import DENSE, SCALARS, SETTINGS, operation_name
from gemmery.contracts.operation import Operation
from gemmery.contracts.parameters import Parameter
from gemmery.contracts.signature import Scalar
from gemmery.operations.declared.functions import PyTorch
from gemmery.operations.declared.operation import declare_operation
from gemmery.operations.declared.tensors import Tensor
from gemmery.operations.declared.variants import declare_variants
from gemmery.operations.experts import inputs
from gemmery.operations.experts.baseline import grouped_products
from gemmery.operations.experts.reference import reference, tolerance
from gemmery.operations.pytorch import pytorch_name
from gemmery.quantization.formats import FACTOR_BYTES, FORMATS, RECORD_DEPTH, TILE_ROWS

_SIZES = ("tokens", "hidden", "intermediate", "experts", "top_k", *SETTINGS)
# The first case is round and the second odd. Then come one token, more slots than two tiles hold,
# more experts than threads sort, and more slots than one block sorts. Packed weights have these
# rounded up to the sizes that they allow.
_EDGE_CASES = (
    (32, 128, 128, 4, 2, 0),
    (37, 200, 72, 5, 3, 100),
    (1, 264, 136, 3, 2, 0),
    (197, 72, 40, 2, 2, 200),
    (3, 8, 8, 515, 9, 0),
    (1031, 16, 8, 3, 2, 100),
)
_OTHERS = {
    "activation": (3, 4, 1, 0),
    "interleaved": (1,),
    "alpha": (1.702,),
    "limit": (1.5,),  # low enough for many values to reach it
    "up_offset": (1.0,),
}


def _flops(tokens: int, hidden: int, intermediate: int, top_k: int) -> int:
    return 6 * tokens * top_k * hidden * intermediate


def _bytes_moved(
    format: str, tokens: int, hidden: int, intermediate: int, experts: int, top_k: int, skew: int
) -> int:
    """The tokens, the outputs, and the weights of the experts that a timed route uses."""
    used = inputs.experts_in_use(tokens, experts, top_k, skew)
    each = 2 if format == DENSE else FORMATS[format].record_bytes / (TILE_ROWS * RECORD_DEPTH)
    return int(3 * hidden * intermediate * used * each) + 4 * tokens * hidden


def _weights(format: str, transposed: bool) -> list[Tensor]:
    if format == DENSE:
        step = -1 if transposed else 1
        return [
            Tensor("gate_up", ("experts", *("2 * intermediate", "hidden")[::step])),
            Tensor("down", ("experts", *("hidden", "intermediate")[::step])),
        ]

    def line(depth: str, rows: int) -> str:
        factors, record = (
            n * rows // TILE_ROWS for n in (FACTOR_BYTES, FORMATS[format].record_bytes)
        )
        return f"{factors} + ceil_div({depth}, {RECORD_DEPTH}) * {record}"

    # gate_up's tiles are counted by rows, so that the call reveals `intermediate`.
    gate_up = ("experts", 2, "intermediate", line("hidden", 1))
    down = ("experts", f"ceil_div(hidden, {TILE_ROWS})", line("intermediate", TILE_ROWS))
    return [
        Tensor(name, shape, dtype="uint8", fill=functools.partial(fill, format))
        for name, shape, fill in (
            ("gate_up", gate_up, inputs.packed_gate_up),
            ("down", down, inputs.packed_down),
        )
    ]


def _tensors(format: str, transposed: bool) -> list[Tensor]:
    slots, optional = ("tokens", "top_k"), functools.partial(Tensor, optional=True)
    return [
        Tensor("x", ("tokens", "hidden"), fill=inputs.small_tokens),
        *_weights(format, transposed),
        Tensor("ids", slots, dtype="int64", other_dtype="int32", fill=inputs.routes),
        Tensor("weights", slots, dtype="fp32", other_dtype="same", fill=inputs.routing_weights),
        Tensor("out", ("tokens", "hidden"), role="out"),
        optional("gate_up_bias", ("experts", "2 * intermediate"), fill=inputs.gate_up_biases),
        optional("down_bias", ("experts", "hidden"), fill=inputs.down_biases),
    ]


def _declare(weights: str, transposed: bool) -> Operation:
    """Declares one variant. A packed weight has one layout, so `transposed` means nothing to it."""
    transposed = transposed and weights == DENSE
    restrictions = ["intermediate > 0 and experts > 0 and top_k > 0"]
    cases = [dict(zip(_SIZES, case, strict=True)) for case in _EDGE_CASES]
    if weights != DENSE:
        restrictions.append(f"intermediate % {TILE_ROWS // 2} == 0")
        cases = [
            case | {"intermediate": case["intermediate"] + -case["intermediate"] % TILE_ROWS}
            for case in cases
        ]
        cases.append(cases[1] | {"intermediate": 96})
    with_layout = functools.partial(functools.partial, format=weights, transposed=transposed)
    baseline = functools.partial(grouped_products, transposed=transposed)
    operation = declare_operation(
        name=operation_name(weights, transposed),
        dtypes=("bf16", "fp16"),
        sizes=_SIZES,
        settings=SETTINGS,
        tensors=_tensors(weights, transposed),
        scalars=[Scalar(name, *each, _OTHERS[name]) for name, each in SCALARS.items()],
        restrictions=restrictions,
        reference=PyTorch(with_layout(reference)) if pytorch_name() else with_layout(reference),
        tolerance=functools.partial(tolerance, weights),
        hard_inputs=inputs.HARD,
        # Larger weights would overflow the activations, which are rounded to the element type.
        extremes=("nan",),
        edge_cases=cases,
        flops=_flops,
        bytes_moved=functools.partial(_bytes_moved, weights),
        baseline=PyTorch(baseline) if weights == DENSE else None,
    )
    # Its tolerance is made for these inputs, so a user's further trials do not apply.
    operation.checker.is_users, operation.checker.distributions = False, ()
    operation.source_files += ("calls/experts.py", "quantization/*.py")
    return operation


EXPERTS = declare_variants(
    name="experts",
    parameters=(
        Parameter("weights", default=DENSE, choices=(DENSE, *FORMATS)),
        Parameter("transposed", default=False, choices=(False, True)),
    ),
    declare=_declare,
    size_defaults=SETTINGS,
)
EXPERTS.source_digest = "experts"  # so that an edit to a family.py does not verify again
