"""The hopper family's time on an H100, in microseconds, before any kernel is compiled.

The constants were fitted to some 30,000 timings, and sm90_gemm/cost.cuh has the same model for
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

    pieces = split - (split - 1) * stream_k
    waves, left = divmod(tiles * pieces, workers)
    turns, turn_steps = waves + (left > 0), ceil_div(steps, pieces)
    outputs, ping_pong = tile_m * tile_n / 1e3, point["ping_pong"]

    # What limits a step. A narrow wgmma is bound by reading shared memory.
    product = slabs * rows / 64 * larger(2 * columns, 64 + columns) / CLOCK
    # Between tiles the tensor cores wait. A C that TMA cannot address is stored element by element.
    store = 0.0093 + 0.0127 * (point["consumers"] == 1) + 0.1 * (n % 8 > 0)
    pause = 0.38 + (1 - ping_pong) * (0.29 + store * outputs) + 0.0175 * swap * outputs
    pause = pause * (turns - 1) / turns / turn_steps
    # TMA is far slower at lines that start in the middle of a sector.
    straddling = (k * element % 32 == 16) * 3.3 * (height / cluster_n + width / cluster_m)
    ingest = 0.034 + slabs * (height + width + straddling) / CLOCK
    latency = 0.97 / point["stages"]
    # Neighbouring blocks load the same right operand, and get it faster than L2's own rate allows.
    shared = (width + (height - width) * swap) * (cluster == 1) * (1 - stream_k - in_cluster)
    l2 = slabs * (height * cluster_m + width * cluster_n - 0.67 * shared) * 8.5e-6
    # Memory takes long runs of C faster than short ones.
    traffic = (m + n) * k * element + 2 * m * n * (0.9 + 29 / tile_n + 0.26 * ping_pong)
    memory = traffic * sizes["batch"] / tiles / steps / 3.11e6

    def step(busy: Any) -> Any:
        """A soft maximum, since limits that are close interfere. A busy chip lowers its clock."""
        throttled = product * (1 + 0.2 * busy / workers) + pause
        limits = throttled**4 + ingest**4 + latency**4 + busy**4 * (l2**4 + memory**4)
        return (busy > 0) * limits**0.25

    sharers = stream_k * smaller(workers, left * split)
    last_wave = left + stream_k * (sharers - left)
    last_steps = ceil_div(turn_steps * left, larger(last_wave, 1))
    loop = waves * turn_steps * step(workers) + last_steps * step(last_wave)
    last_tiles = (left + workers * (left == 0)) * cluster
    stores = (0.042 + 0.0175 * swap) * outputs + last_tiles * height * width / 5e6
    launch = 3.22 + 0.00053 * slabs * (height + width)
    received = outputs * (split - 1) / smaller(split, 4 * point["consumers"])
    reduction = (
        in_cluster * turns * (0.38 + 0.11 * received)
        + (sharers > 0) * (1.08 + outputs * 0.063 * (ceil_div(sharers, larger(left, 1)) - 1))
        + outputs * cluster * (0.0005 * sharers + 0.0023 * two_stage * tiles * split)
        + two_stage * 0.9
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
    narrow_band = (options["order"] < 8) * (time > 40)
    needless_band = (options["order"] < 16) * (tile_rows <= options["order"])
    return without_pdl + narrow_band + needless_band
