"""The cpu family: packed panels, a register-tiled SIMD micro-kernel, and OpenMP threads."""

from gemmery.authoring import GEMM, Arch, Family, Parameter, Tiling

LARGEST_BLOCK = 8192


def block_size(block_m: int, block_n: int, block_k: int) -> str | None:
    if max(block_m, block_n, block_k) > LARGEST_BLOCK:
        return f"a block of {block_m}x{block_n}x{block_k} has a side above {LARGEST_BLOCK}"
    return None


def block_depth(block_k: int) -> str | None:
    return f"block_k={block_k} is not a multiple of 32" if block_k % 32 else None


def registers(micro_m: int, micro_vectors: int, arch: Arch) -> str | None:
    needed = (micro_m + 1) * micro_vectors + 1  # accumulators, a row of B, and a value of A
    available = 32 if arch.isa in ("x86-64-v4", "armv8-a") else 16
    if needed > available:
        return (
            f"a {micro_m}x{micro_vectors} micro-tile needs {needed} vector registers, "
            f"and {arch.isa} has {available}"
        )
    return None


FAMILY = Family(
    operation=GEMM,
    variants=("multi_d", "batched", "grouped", "linear", "gated"),
    # Each block of K is summed in order, and then added to the blocks before it.
    summation=lambda point, options: f"in blocks of {point['block_k']}",
    general={},
    archs=("cpu",),
    parameters=(
        Parameter("block_m", default=1024),
        Parameter("block_n", default=512),
        Parameter("block_k", default=256),
        Parameter("micro_m", default=6),
        Parameter("micro_vectors", default=2),
    ),
    rules=(block_size, block_depth, registers),
    tiling=lambda point: Tiling((point["block_m"], point["block_n"], point["block_k"])),
    spell=lambda point: "cpu_{block_m}x{block_n}x{block_k}_{micro_m}x{micro_vectors}".format(
        **point
    ),
)
