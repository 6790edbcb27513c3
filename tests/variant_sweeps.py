"""A sweep for each variant, with one kernel of each family that has it."""

PADS = {"pad_m": True, "pad_n": True, "pad_k": True}
TILE = {"family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 64, "persistent": True, **PADS}
SHUFFLED = TILE | {"pipeline": "preshufflev2", "scheduler": "default"}
NARROW = {"warp_tile_m": 16, "warp_tile_n": 16, "warp_tile_k": 32}
HOPPER = {"family": "hopper", "tile_m": 128, "tile_n": 128, "cluster_m": 2, "pdl": True}
HOPPER_FP8 = HOPPER | {"tile_k": 128}
CPU = {"family": "cpu", "block_m": 48, "block_n": 96, "block_k": 64}
SPLIT = {"split_k": [1, 2]}
GROUPED = {"batching": "grouped"}

# By name: the variant, the dtype, the layout and the spaces.
VARIANTS = {
    "streamed": ({"streamed": True}, "bf16", "rcr", TILE, HOPPER),
    "multi_d": (
        {"op": "AddMultiply"}, "bf16", "rcr",
        TILE | SPLIT, HOPPER | SPLIT | {"ping_pong": True}, CPU,
    ),
    "gelu": (
        {"op": "BiasGelu", "output": "fp32"}, "fp16", "rrr",
        TILE | {"epilogue": "default"}, HOPPER | SPLIT, CPU,
    ),
    "linear": ({"layer": "linear"}, "bf16", "rcr", TILE | SPLIT),
    "abd": (
        {"a_op": "AddScale", "a_tensors": 2, "b_op": "MultiDMultiply", "b_tensors": 2,
         "op": "MultiDAdd", "d_tensors": 1},
        "fp16", "crr", TILE | {"pipeline": "compv4"},
    ),
    "batched": (
        {"batching": "batched"}, "bf16", "ccr",
        TILE | SPLIT | {"persistent": False},
        HOPPER | SPLIT | {"reduction": ["two_stage", "stream_k"]}, CPU,
    ),
    "grouped": (
        GROUPED, "bf16", "rcr", TILE | {"persistent": False}, HOPPER | {"tile_n": 256}, CPU,
    ),
    "grouped_silu": (
        GROUPED | {"op": "BiasSilu"}, "fp16", "rrr",
        TILE | {"pipeline": "mem"}, HOPPER | {"ping_pong": True}, CPU,
    ),
    "preshuffle": ({"preshuffle": "32x16"}, "fp16", "rcr", SHUFFLED | SPLIT),
    "grouped_preshuffle": (GROUPED | {"preshuffle": "16x32"}, "bf16", "rcr", SHUFFLED | NARROW),
    "unscaled": ({"accumulation": "fast"}, "bf8", "rcr", TILE | NARROW, HOPPER_FP8 | SPLIT),
    "by_tensor": ({"scales": "tensor", "output": "bf16"}, "fp8", "rcr", TILE, HOPPER_FP8),
    "by_line": (
        {"scales": "rowcol", "output": "fp32"}, "fp8", "rcr",
        TILE | NARROW | {"warp_tile_k": 64}, HOPPER_FP8 | {"ping_pong": True, "tile_m": 64},
    ),
    "by_block": (
        {"scales": "block"}, "fp8", "rcr",
        TILE | SPLIT | {"warp_tile_k": 32}, HOPPER_FP8 | SPLIT | {"tile_m": 256},
    ),
    "by_block_of_a": ({"scales": "block_a"}, "bf8", "rcr", TILE, HOPPER_FP8 | {"tile_n": 176}),
    "grouped_fp8": (GROUPED | {"scales": "block_b"}, "fp8", "rcr", TILE, HOPPER_FP8),
}  # fmt: skip


def write_variant_sweeps(project, family):
    """Gives their names, joined."""
    written = []
    for name, (variant, dtype, layout, *spaces) in VARIANTS.items():
        if spaces := [space for space in spaces if space["family"] == family]:
            project.write_sweep(
                *spaces, name=f"v_{name}", variant=variant, dtype=dtype, layout=layout,
                problems="64x128x256",
            )  # fmt: skip
            written.append(f"v_{name}")
    return ",".join(written)


SWEEPS_WITHOUT_AMD_KERNELS = {
    "attention",
    "experts",
    "gated",
    "hopper_search",
    "linear_fp8",
    "quantized",
}
