"""The hopper family's time on an H100, in microseconds, before any kernel is compiled.

The constants were fitted to some 25,000 timings, and sm90_gemm/cost.cuh has the same model for
compiled kernels. Parameters and options may be arrays, so a condition is a factor of 0 or 1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gemmery.authoring import FP8, Options, Point

SMS = 132
# The SMs that clusters of each size fill, since a cluster must lie within one group of SMs.
CLUSTERED_SMS = (SMS, SMS, SMS, 117, 120, 110, 96, 98, 112)
CLOCK = 1980
TIE_BREAK = 1e-4  # ranks settings that are equally fast, so that a shortlist keeps only one


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def smaller(a: Any, b: Any) -> Any:
    return a + (b - a) * (b < a)


def larger(a: Any, b: Any) -> Any:
    return a + (b - a) * (b > a)


def estimate(point: Point, options: Options, sizes: Mapping[str, int]) -> Any:
    """Gives math.inf where the kernel declines. Projections are launched one by one."""
    parts = sizes.get("parts", 1)
    m, k = float(max(sizes["M"], 1)), float(max(sizes["K"], 1))
    n = float(ceil_div(max(sizes["N"], 1), parts) * point["operation"].b_tensors)
    tile_m, tile_n, swap = point["tile_m"], point["tile_n"], point["swap"]
    cluster_m, cluster_n = point["cluster_m"], point["cluster_n"]
    cluster, element = cluster_m * cluster_n, 1 if point["dtype"] in FP8 else 2
    split: Any = options["split_k"]
    two_stage = (split > 1) * np.isin(options["reduction"], ("two_stage", "atomic"))
    stream_k = (split > 1) * (options["reduction"] == "stream_k")
    in_cluster = (split > 1) * (options["reduction"] == "cluster")

    tile_rows = ceil_div(m, tile_m * cluster_m)
    tile_columns = ceil_div(n, tile_n * cluster_n)
    tiles = tile_rows * tile_columns * sizes["batch"]
    steps, slabs = ceil_div(k, point["tile_k"]), point["tile_k"] * element / 128
    workers = np.take(CLUSTERED_SMS, cluster + (split - 1) * in_cluster, mode="clip") // cluster
    height, width = smaller(tile_m, m), smaller(tile_n, n)
    rows = tile_m + (tile_n - tile_m) * swap
    columns = tile_m + tile_n - rows

    # What limits a step. A narrow wgmma is bound by reading shared memory.
    product = slabs * rows / 64 * larger(2 * columns, 64 + columns) / CLOCK
    ingest = 0.03 + slabs * (height + width) / CLOCK
    latency = 0.97 / point["stages"]
    # Neighbouring blocks load the same right operand, and get it faster than L2's own rate allows.
    shared = (width + (height - width) * swap) * (cluster == 1) * (1 - stream_k - in_cluster)
    l2 = slabs * (height * cluster_m + width * cluster_n - 0.55 * shared) * 9e-6
    bytes_moved = ((m + n) * k * element + 2 * m * n) * sizes["batch"]
    memory = bytes_moved / tiles / steps * (1 + 0.033 / slabs) / 3.19e6

    def step(busy: Any) -> Any:
        """A soft maximum, since limits that are close interfere. A busy chip lowers its clock."""
        throttled = product * (1 + 0.21 * busy / workers)
        limits = throttled**4 + ingest**4 + latency**4 + busy**4 * (l2**4 + memory**4)
        return (busy > 0) * limits**0.25

    pieces = split - (split - 1) * stream_k
    waves, left = divmod(tiles * pieces, workers)
    sharers = stream_k * smaller(workers, left * split)
    last_wave = left + stream_k * (sharers - left)
    last_steps = ceil_div(ceil_div(steps, pieces) * left, larger(last_wave, 1))
    loop = waves * ceil_div(steps, pieces) * step(workers) + last_steps * step(last_wave)

    turns, outputs = waves + (left > 0), tile_m * tile_n / 1e3
    # A C that TMA cannot address is stored element by element.
    store = 0.0026 + 0.008 * (point["consumers"] == 1) + 0.1 * (n % 8 > 0)
    stores = (turns - 1) * (1 - point["ping_pong"]) * (0.32 + store * outputs)
    stores = stores + (0.044 + 0.016 * swap * turns) * outputs
    stores = stores + (left + workers * (left == 0)) * cluster * height * width / 7.7e6
    launch = 3.3 + 0.00062 * slabs * (height + width)
    received = outputs * (split - 1) / smaller(split, 4 * point["consumers"])
    reduction = (
        in_cluster * turns * (0.35 + 0.11 * received)
        + (sharers > 0) * (1.06 + outputs * 0.061 * (ceil_div(sharers, larger(left, 1)) - 1))
        + outputs * cluster * (0.0007 * sharers + 0.0023 * two_stage * tiles * split)
        + two_stage * 0.92
    )  # fmt: skip
    time = parts * (launch + loop + stores + reduction)

    bands = tile_rows * cluster_m + (tile_columns * cluster_n - tile_rows * cluster_m) * swap
    launches = parts + two_stage + (k % 8 > 0)
    time = time * (1 + TIE_BREAK * (split / 8 + _needless(options, time, bands, launches)))
    unclustered = (split > 8) + (cluster > 1) + point["ping_pong"]
    return np.where((split > steps) + in_cluster * unclustered, np.inf, time)[()]


def _needless(options: Mapping[str, Any], time: Any, tile_rows: Any, launches: Any) -> Any:
    """Marks the settings that another does as well as, where the model cannot tell them apart.

    `pdl` costs 0.2 microseconds behind a kernel that does not hand over, and gains more behind one
    that does. So only a short, single launch is worth timing without it. Likewise only a short
    kernel with many tile rows gains from a narrow band.
    """
    without_pdl = (1 - options["pdl"]) * ((time > 60) + (launches > 1))
    narrow_band = (options["order"] < 16) * ((time > 40) + (tile_rows <= options["order"]))
    return without_pdl + narrow_band
