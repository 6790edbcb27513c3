"""The layers' references, and a sweep for each way in which a Hopper tile holds its sums."""

import math

import numpy as np

from gemmery.families import Families
from gemmery.locations import DATA
from gemmery.operations.gemm import GEMM
from gemmery.results.files import RESULT_COLUMNS, to_csv
from gemmery.runtime.dtypes import limits_of, numpy_type
from gemmery.sweep.documents import Entry
from gemmery.sweep.variants import read_variants
from gemmery.toolchains.trailer import read_intact

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}

HOPPER = {"family": "hopper", "pdl": True}
SWAPPED = HOPPER | {"swap": True}
LINEAR, GATED = {"layer": "linear"}, {"layer": "gated"}
FP8 = {"tile_k": 128}

# By name: the variant, the dtype, the layout and the space.
HOPPER_LAYERS = {
    "linear_wide": (LINEAR, "bf16", "rcr", HOPPER | {"tile_m": 128, "tile_n": 256, "cluster_m": 2}),
    "linear_ping_pong": (
        LINEAR, "bf16", "rcr", HOPPER | {"tile_m": 128, "tile_n": 176, "ping_pong": True},
    ),
    "linear_narrow": (
        LINEAR, "fp16", "crr", HOPPER | {"tile_m": 64, "tile_n": 64, "consumers": 1},
    ),
    "linear_swapped": (
        LINEAR, "bf16", "rcr",
        SWAPPED | {"tile_m": 16, "tile_n": 64, "tile_k": 128, "consumers": 1},
    ),
    "linear_swapped_wide": (LINEAR, "bf16", "rcr", SWAPPED | {"tile_m": 72, "tile_n": 256}),
    "gated_wide": (GATED, "bf16", "rcr", HOPPER | {"tile_m": 128, "tile_n": 256, "cluster_m": 2}),
    "gated_ping_pong": (
        GATED, "bf16", "rcr",
        HOPPER | {"tile_m": 128, "tile_n": 144, "tile_k": 128, "ping_pong": True},
    ),
    "gated_swapped": (
        GATED, "bf16", "rcr", SWAPPED | {"tile_m": 16, "tile_n": 128, "consumers": 1},
    ),
    "gated_swapped_wide": (
        GATED, "fp16", "rcr", SWAPPED | {"tile_m": 80, "tile_n": 256, "cluster_m": 2},
    ),
    "fp8_by_line": (
        LINEAR | {"scales": "rowcol", "output": "bf16"}, "fp8", "rcr",
        HOPPER | FP8 | {"tile_m": 128, "tile_n": 128},
    ),
    "fp8_swapped": (
        LINEAR | {"scales": "rowcol", "output": "bf16"}, "fp8", "rcr",
        SWAPPED | FP8 | {"tile_m": 16, "tile_n": 64, "consumers": 1},
    ),
    "fp8_by_block": (
        LINEAR | {"scales": "block"}, "fp8", "rcr", HOPPER | FP8 | {"tile_m": 128, "tile_n": 128},
    ),
}  # fmt: skip


def write_layer_sweeps(project, names=HOPPER_LAYERS):
    """Gives their names, joined."""
    for name in names:
        variant, dtype, layout, space = HOPPER_LAYERS[name]
        project.write_sweep(space, name=name, variant=variant, dtype=dtype, layout=layout)
    return ",".join(names)


def library_of(project, name):
    variant, dtype, layout, space = HOPPER_LAYERS[name]
    scales = f"_scales_{variant['scales']}*" if "scales" in variant else ""
    tile = f"{space['tile_m']}x{space['tile_n']}"
    [path] = project.libraries(f"gemm_{dtype}_{layout}_hopper_{tile}x*_{variant['layer']}{scales}")
    return path


def operation_of(variant, arch):
    ops = Families([DATA / "kernels"]).ops
    [operation] = read_variants(Entry(variant, "variant"), GEMM, arch, ops)
    return operation


def normal(shape, seed, scale=1, dtype="bf16"):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(numpy_type(dtype))


def wide(array):
    return 0 if array is None else array.astype(np.float64)


def assert_rounded_once(found, expected, of_sums=2e-5):
    """Within half a last place, and what summing in fp32 loses."""
    half_a_place = float(limits_of(found.dtype).eps) / 2
    np.testing.assert_allclose(wide(found), expected, rtol=half_a_place, atol=of_sums)


def make_up_results(path, times):
    """`times` has each library's at M = 16 and at M = 4096."""
    rows = [
        {"kernel": library.stem, "sizes": f"{m}x64x64", "latency_ms": ms, "status": "ok"}
        | {"cost": 1, "library_sha256": read_intact(library).sha256, "format": 1}
        for library, its in times.items()
        for m, ms in zip((16, 4096), its, strict=True)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(to_csv(RESULT_COLUMNS, rows))
