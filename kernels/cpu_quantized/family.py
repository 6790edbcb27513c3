"""The cpu_quantized family: a few rows of weights are unpacked into L1 and multiplied there."""

from gemmery.authoring import QUANTIZED, Family, Parameter, Tiling


def whole_records(block_k: int) -> str | None:
    return f"block_k={block_k} is not a multiple of 128" if block_k % 128 else None


FAMILY = Family(
    operation=QUANTIZED,
    variants=("linear", "gated"),
    general={},
    archs=("cpu",),
    parameters=(
        Parameter("block_m", default=48, most=1024),
        Parameter("block_k", default=1024, most=8192),
    ),
    rules=(whole_records,),
    tiling=lambda point: Tiling((point["block_m"], 64, point["block_k"])),
    spell=lambda point: "cpu_{block_m}x{block_k}".format(**point),
    # Each lane sums its part of K in order, whatever the blocks.
    summation=lambda point, options: "by lanes",
)
