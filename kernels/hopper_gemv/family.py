"""The hopper_gemv family: 16-bit weights times a few tokens, with little fixed cost."""

import math
from collections.abc import Mapping
from typing import Any

from gemmery.authoring import ARCHS, GEMM, Family, Options, Parameter, Point, Tiling

SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
REGISTERS_OF_AN_SM = 65536


def rows(point: Point) -> int:
    """A block's rows, of both weights if the layer is gated."""
    return int(point["tile_n"] * point["operation"].b_tensors)


def shared_bytes(point: Point) -> int:
    """The partial sums of the most tokens. A call with fewer asks for less."""
    return int(4 * point["warps"] * point["tile_m"] * rows(point))


def operands(dtype: str, layout: str) -> str | None:
    if dtype not in ("fp16", "bf16") or layout != "rcr":
        return f"it takes fp16 or bf16 in the layout rcr, not {dtype} {layout}"
    return None


def shared_memory(**point: Any) -> str | None:
    if (needed := shared_bytes(point)) > SHARED_BYTES:
        return f"the partial sums need {needed} bytes, and a block has {SHARED_BYTES}"
    return None


def registers(**point: Any) -> str | None:
    lines = rows(point) + point["tile_m"]
    accumulators = rows(point) * max(point["tile_m"], 16) // 32
    needed = 16 + lines * point["tile_k"] // 64 + lines // 4 + accumulators
    if needed > (most := min(255, REGISTERS_OF_AN_SM // (32 * point["warps"]))):
        return f"a step's loads and the accumulators would take {needed} registers, of {most}"
    return None


def estimate(point: Point, options: Options, sizes: Mapping[str, int]) -> float:
    """Microseconds on an H100: a soft maximum of what memory, an SM and a warp each take."""
    m, k, blocks = sizes["M"], sizes["K"], -(-sizes["N"] // point["tile_n"])
    if m > point["tile_m"] or k % 8:
        return math.inf
    blocks_of_an_sm, warps = -(-blocks // 132), point["warps"]
    memory = 2 * k * blocks * rows(point) / 3.15e6
    ingest = 2 * k * blocks_of_an_sm * (rows(point) + m) / 62e3
    resident = max((40 if rows(point) + point["tile_m"] <= 16 else 24) // warps, 1)
    rounds = -(-k // (point["tile_k"] * warps)) * -(-blocks_of_an_sm // resident)
    time = 2.7 + (memory**4 + ingest**4 + (0.56 * rounds) ** 4) ** 0.25 + warps / 1e3
    time *= 1.03 ** ((point["tile_m"] - m) // 8)  # groups of tokens that are not there
    # A prefetch pays only for a large weight, and only while the previous kernel ends.
    return float(time * (1 + 1e-4 * bool(options["lookahead"]) * (time < 7 or not options["pdl"])))


FAMILY = Family(
    operation=GEMM,
    variants=("linear", "gated"),
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m", default=8, choices=(8, 16, 32)),
        Parameter("tile_n", default=8, choices=(8, 16, 24, 32, 48, 64)),
        Parameter("tile_k", default=128, choices=(64, 128, 256)),
        Parameter("warps", default=8, choices=(2, 4, 8, 16, 32)),
    ),
    options=(
        Parameter("pdl", default=False, choices=(False, True)),
        Parameter("lookahead", default=0, choices=(0, 8, 16, 32, 64, 128, 256)),
    ),
    rules=(operands, shared_memory, registers),
    spell=lambda point: "gemv_{tile_m}x{tile_n}x{tile_k}_w{warps}".format(**point),
    estimate=estimate,
    dynamic_shared_bytes=shared_bytes,
    tiling=lambda point: Tiling(
        (point["tile_m"], point["tile_n"], point["tile_k"]), threads=32 * point["warps"]
    ),
)
