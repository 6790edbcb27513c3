"""The hopper_quantized_gemv family: packed weights times a few tokens, with little fixed cost."""

from typing import Any

from gemmery.authoring import ARCHS, QUANTIZED, Family, Parameter, Point, Tiling

SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
REGISTERS_OF_AN_SM = 65536
DEPTH = 128  # The K that one record of a packed weight holds.
TOKEN_BYTES = 2 * DEPTH + 16  # One token's line in shared memory, with its padding.


def fragments(point: Point) -> int:
    """How many 16-row fragments of the weights each warp multiplies."""
    return int(point["tile_n"] // 16 * point["operation"].b_tensors)


def shared_bytes(point: Point) -> int:
    """What a block needs for the most tokens. A call with fewer asks for less."""
    token_bytes = point["stages"] * TOKEN_BYTES + fragments(point) * 16 * 4
    return int(point["warps"] * point["tile_m"] * token_bytes)


def shared_memory(**point: Any) -> str | None:
    if (needed := shared_bytes(point)) > SHARED_BYTES:
        return f"the tokens and partial sums need {needed} bytes, and a block has {SHARED_BYTES}"
    return None


def registers(**point: Any) -> str | None:
    format = point["operation"].format
    record_registers = 2 * format.bits + DEPTH // format.group * {"": 0, "fp16": 2, "fp32": 2}.get(
        format.scale, 1
    )
    fragment_registers = point["stages"] * record_registers + point["tile_m"] // 2 + 6
    needed = 32 + fragments(point) * fragment_registers
    if needed > (most := min(255, REGISTERS_OF_AN_SM // (32 * point["warps"]))):
        return f"weights in flight and accumulators would take {needed} registers, of {most}"
    return None


FAMILY = Family(
    operation=QUANTIZED,
    variants=("linear", "gated"),
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m", default=8, choices=(8, 16)),
        Parameter("tile_n", default=16, choices=(16, 32, 64)),
        Parameter("warps", default=8, choices=(2, 4, 8, 16, 32)),
        Parameter("stages", default=2, most=8),
    ),
    options=(
        Parameter("pdl", default=False, choices=(False, True)),
        Parameter("lookahead", default=0, choices=(0, 8, 16, 32, 64, 128, 256)),
    ),
    rules=(shared_memory, registers),
    spell=lambda point: "gemv_{tile_m}x{tile_n}_s{stages}_w{warps}".format(**point),
    dynamic_shared_bytes=shared_bytes,
    tiling=lambda point: Tiling(
        (point["tile_m"], point["tile_n"], DEPTH), threads=32 * point["warps"]
    ),
)
