"""The cpu family: packed panels, a micro-kernel in vector or AMX registers, and OpenMP threads."""

from collections.abc import Mapping

from gemmery.authoring import GEMM, Arch, Family, Parameter, Point, Tiling

LARGEST_BLOCK = 8192
AMX_TILE = (32, 2)


def block_size(block_m: int, block_n: int, block_k: int) -> str | None:
    if max(block_m, block_n, block_k) > LARGEST_BLOCK:
        return f"a block of {block_m}x{block_n}x{block_k} has a side above {LARGEST_BLOCK}"
    return None


def block_depth(block_k: int) -> str | None:
    return f"block_k={block_k} is not a multiple of 32" if block_k % 32 else None


def unpacked_operands(packed: bool, layout: str, micro_vectors: int) -> str | None:
    if not packed and layout[0] != "r":
        return "packed=false needs a row-major A"
    if not packed and micro_vectors not in (1, 2, 4):
        return "packed=false needs micro_vectors to be 1, 2 or 4"
    return None


def registers(micro_m: int, micro_vectors: int, packed: bool, dtype: str, arch: Arch) -> str | None:
    if packed and (micro_m, micro_vectors) == AMX_TILE:
        on_amx = arch.isa == "x86-64-v4-amx" and dtype == "bf16"
        return None if on_amx else "a 32x2 micro-tile is AMX's, for bf16 with isa=x86-64-v4-amx"
    needed = (micro_m + 1) * micro_vectors + 1  # accumulators, a row of B, and a value of A
    available = 32 if arch.isa.startswith(("x86-64-v4", "armv8-a")) else 16
    if needed > available:
        return (
            f"a {micro_m}x{micro_vectors} micro-tile needs {needed} vector registers, "
            f"and {arch.isa} has {available}"
        )
    return None


def summation(point: Point, options: Mapping[str, str]) -> str:
    if not point["packed"]:
        return "unpacked"
    if (point["micro_m"], point["micro_vectors"]) == AMX_TILE:
        return "on AMX"
    # Each block of K is summed in order, and then added to the blocks before it.
    return f"in blocks of {point['block_k']}"


def spell(point: Point) -> str:
    name = "cpu_{block_m}x{block_n}x{block_k}_{micro_m}x{micro_vectors}".format(**point)
    return name if point["packed"] else f"{name}_unpacked"


FAMILY = Family(
    operation=GEMM,
    variants=("multi_d", "batched", "grouped", "linear", "gated"),
    summation=summation,
    general={},
    archs=("cpu",),
    parameters=(
        Parameter("block_m", default=1024),
        Parameter("block_n", default=512),
        Parameter("block_k", default=256),
        Parameter("micro_m", default=6),
        Parameter("micro_vectors", default=2),
        Parameter("packed", default=True, choices=(True, False)),
    ),
    rules=(block_size, block_depth, unpacked_operands, registers),
    tiling=lambda point: Tiling((point["block_m"], point["block_n"], point["block_k"])),
    spell=spell,
)
