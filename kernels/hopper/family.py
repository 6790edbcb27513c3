"""The hopper family: TMA, wgmma and warp specialisation.

The rows and columns here are wgmma's, as common/nvidia/sm90_gemm/layout.cuh explains.
"""

from dataclasses import dataclass, replace
from typing import Any

from estimate import estimate

from gemmery.authoring import (
    ARCHS,
    FP8,
    GEMM,
    Arch,
    Family,
    Gemm,
    Options,
    Parameter,
    Point,
    Tiling,
    Wgmma,
)

SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
SHARED_BYTES_OF_TWO = 113 * 1024  # for each of two blocks: the system keeps 1 KB a block
REDUCTIONS = ("two_stage", "atomic", "stream_k", "cluster")
MOST_STAGES = 32
MOST_ACCUMULATORS = 192
WORKING_REGISTERS = 48  # a consumer's addresses, counters and temporaries
VARIANT_REGISTERS = 16  # extra, for a batch or a group
LINEAR_REGISTERS = 24  # extra, for a linear layer's bias and residual


@dataclass(frozen=True)
class Block:
    """What one thread block needs, for a point of the sweep."""

    arch: Arch
    operation: Gemm
    dtype: str
    layout: str
    tile_m: int
    tile_n: int
    tile_k: int
    swap: bool
    consumers: int
    ping_pong: bool
    cluster_m: int
    cluster_n: int
    stages: int

    @property
    def outputs_n(self) -> int:
        """The output's columns in a tile. In a gated layer, tile_n counts both weights."""
        return self.tile_n // self.operation.b_tensors

    @property
    def rows(self) -> int:
        return self.outputs_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.outputs_n

    @property
    def wgmma_n(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def cluster_rows(self) -> int:
        return self.cluster_n if self.swap else self.cluster_m

    @property
    def cluster_columns(self) -> int:
        return self.cluster_m if self.swap else self.cluster_n

    @property
    def depth(self) -> int:
        """The tile's K in 16-bit units, so that two fp8 elements count as one."""
        return self.tile_k // (2 if self.dtype in FP8 else 1)

    @property
    def row_blocks(self) -> int:
        return self.rows // (64 if self.ping_pong else 64 * self.consumers)

    @property
    def accumulators(self) -> int:
        """A thread's accumulators, including the extra set that fp8 promotion needs."""
        blocks = self.row_blocks * self.operation.b_tensors + self.operation.promotes(self.dtype)
        return blocks * self.columns // 2

    @property
    def consumer_registers(self) -> int:
        """What setmaxnreg gives a consumer, or 0 where an even share of the registers is enough."""
        return 232 if self.consumers == 2 and self.accumulators > 64 else 0

    @property
    def producer_registers(self) -> int:
        return 40

    @property
    def threads(self) -> int:
        """A warp produces, and one more copies block scales; setmaxnreg takes whole warpgroups."""
        producers = 64 if "block" in self.operation.scaling else 32
        return 128 * self.consumers + (128 if self.consumer_registers else producers)

    @property
    def resident_blocks(self) -> int:
        """The blocks that fit on an SM. With two, the next launch can start beside this one."""
        few_registers = self.accumulators * self.consumers <= 64
        return 2 if few_registers and self.shared_bytes <= SHARED_BYTES_OF_TWO else 1

    @property
    def chunk_columns(self) -> int:
        return min(self.columns, 64)

    @property
    def chunks(self) -> int:
        return self.row_blocks * -(-self.columns // self.chunk_columns)

    @property
    def held_chunks(self) -> int:
        """The chunks of output that wait in spare registers while the next tile starts."""
        if self.ping_pong or self.consumers == 1 or self.accumulators <= 32:
            return 0
        operation = self.operation
        if operation.promotes(self.dtype) or operation.output == "fp32":
            return 0
        working = WORKING_REGISTERS + (VARIANT_REGISTERS if operation.batching else 0)
        working += LINEAR_REGISTERS if operation.layer == "linear" else 0
        spare = max(232 - working - self.accumulators, 0)
        return min(self.chunks, spare // (self.chunk_columns // 4))

    @property
    def fewest_buffers(self) -> int:
        """The fewest staging buffers: one for each 16-bit D, and at least one."""
        return 1 if self.operation.output == "fp32" else max(self.operation.d_tensors, 1)

    @property
    def least_bytes(self) -> int:
        return self.bytes_with(self.fewest_buffers)

    @property
    def staging_buffers(self) -> int:
        """A warp's staging buffers: as many as it can use and the stages leave room for."""
        limit = SHARED_BYTES_OF_TWO if self.least_bytes <= SHARED_BYTES_OF_TWO else SHARED_BYTES
        counts = range(self.fewest_buffers, self.chunks * self.fewest_buffers + 1)
        return max((n for n in counts if self.bytes_with(n) <= limit), default=counts[0])

    @property
    def shared_bytes(self) -> int:
        return self.bytes_with(self.staging_buffers)

    def bytes_with(self, staging_buffers: int) -> int:
        warps = 4 * self.consumers
        scales = 4 * (self.rows + 1) if "block" in self.operation.scaling else 0
        stages = self.stages * ((self.tile_m + self.tile_n) * self.depth * 2 + scales)
        staging = warps * staging_buffers * 16 * self.chunk_columns * 2
        time_out_flag = 2 if self.operation.streamed else 0
        return stages + staging + 8 * (2 * self.stages + warps + 2) + time_out_flag


def block_for(point: Point) -> Block:
    """Turns `stages: full` and `stages: half` into as many as fit."""
    budget = {"full": SHARED_BYTES, "half": SHARED_BYTES_OF_TWO}.get(point["stages"])
    if budget is None:
        return Block(**point)
    none = Block(**{**point, "stages": 0})
    each = replace(none, stages=1).least_bytes - none.least_bytes
    return replace(none, stages=min((budget - none.least_bytes) // each, MOST_STAGES))


def wgmma_shape(
    tile_m: int, tile_n: int, swap: bool, consumers: int, ping_pong: bool
) -> str | None:
    sides = [("tile_m", tile_m), ("tile_n", tile_n)]
    (row_name, rows), (column_name, columns) = reversed(sides) if swap else sides
    row_unit = 64 if ping_pong else 64 * consumers
    column_unit = 16 if columns < 64 else 8
    if rows % row_unit or rows > 256:
        return f"{row_name}={rows} is not a multiple of {row_unit} up to 256"
    if columns % column_unit or columns > 256:
        return f"{column_name}={columns} is not a multiple of {column_unit} up to 256"
    return None


def gated_halves(
    operation: Gemm, tile_m: int, tile_n: int, swap: bool, consumers: int, ping_pong: bool,
    cluster_m: int, cluster_n: int,
) -> str | None:  # fmt: skip
    """Each weight's half must be a legal tile itself."""
    if operation.layer != "gated":
        return None
    reason = wgmma_shape(tile_m, tile_n // 2, swap, consumers, ping_pong)
    reason = reason or multicast(tile_m, tile_n // 2, cluster_m, cluster_n)
    return reason and f"each weight gets half of tile_n={tile_n}, and {reason}"


def tile_depth(dtype: str, tile_k: int) -> str | None:
    line = 128 if dtype in FP8 else 64
    return f"tile_k={tile_k} is not a multiple of {line}" if tile_k % line else None


def promoted_steps(operation: Gemm, dtype: str, tile_n: int, tile_k: int) -> str | None:
    if operation.promotes(dtype) and tile_k != 128:
        return f"sums are promoted every 128 of K, and tile_k is {tile_k}"
    if operation.scaling[1] == "block" and 128 % tile_n:
        return f"tile_n={tile_n} does not divide a block of B's scales, 128"
    return None


def swapped_variant(operation: Gemm, dtype: str, swap: bool) -> str | None:
    features = operation.features(dtype) - {"batched", "linear", "gated"}
    if operation.layer and "block" not in operation.scaling:
        features -= {"fp8"}
    if swap and features:
        return f"swap is not implemented for {' with '.join(sorted(features))}"
    return None


def transposed_operand(layout: str, tile_m: int, tile_n: int) -> str | None:
    if layout[0] == "c" and tile_m % 64:
        return f"a column-major A needs tile_m to be a multiple of 64, not {tile_m}"
    if layout[1] == "r" and tile_n % 64:
        return f"a row-major B needs tile_n to be a multiple of 64, not {tile_n}"
    return None


def two_consumers(consumers: int, ping_pong: bool) -> str | None:
    return "ping_pong needs two consumers" if ping_pong and consumers != 2 else None


def multicast(tile_m: int, tile_n: int, cluster_m: int, cluster_n: int) -> str | None:
    if cluster_m * cluster_n not in (1, 2, 4, 8):
        return f"a cluster of {cluster_m}x{cluster_n} does not have 1, 2, 4 or 8 blocks"
    if tile_m % (8 * cluster_n) or tile_n % (8 * cluster_m):
        return (
            f"a {cluster_m}x{cluster_n} cluster cannot load a {tile_m}x{tile_n} tile "
            "in slices of 8 lines"
        )
    return None


def registers(
    operation: Gemm, dtype: str, tile_m: int, tile_n: int, swap: bool, consumers: int,
    ping_pong: bool,
) -> str | None:  # fmt: skip
    accumulators = tile_m * tile_n // (128 if ping_pong else 128 * consumers)
    if operation.promotes(dtype):
        accumulators += (tile_m if swap else tile_n) // 2
    if accumulators > MOST_ACCUMULATORS:
        return f"a thread would hold {accumulators} accumulators; the most is {MOST_ACCUMULATORS}"
    return None


def stage_count(stages: int | str) -> str | None:
    if isinstance(stages, int) and not 2 <= stages <= MOST_STAGES:
        return f"stages={stages} is not from 2 to {MOST_STAGES}"
    return None


def shared_memory(**point: Any) -> str | None:
    block = block_for(point)
    if block.stages < 2:
        return f"stages={point['stages']} leaves room for fewer than 2 stages"
    if (needed := block.least_bytes) > SHARED_BYTES:
        return f"{block.stages} stages need {needed} bytes, and a block has {SHARED_BYTES}"
    return None


def spell(point: Point) -> str:
    name = "hopper_{tile_m}x{tile_n}x{tile_k}_s{stages}_c{cluster_m}x{cluster_n}_w{consumers}"
    flags = [word for word, key in (("pingpong", "ping_pong"), ("swap", "swap")) if point[key]]
    return "_".join([name.format(**point), *flags])


def template_values(point: Point) -> dict[str, object]:
    block = Block(**point)
    return {"block": block, "wgmma": Wgmma(block.wgmma_n, block.dtype)}


def tiling(point: Point) -> Tiling:
    block = Block(**point)
    warps = (4 if block.ping_pong else 4 * block.consumers, 1, 1)
    instruction = (16, block.wgmma_n, 32 if block.dtype in FP8 else 16)
    if block.swap:
        warps, instruction = (1, warps[0], 1), (instruction[1], 16, instruction[2])
    tile = (block.tile_m, block.outputs_n, block.tile_k)
    return Tiling(tile, warps, instruction, block.threads, persistent=True, double_buffer=True)


def essential_options(options: Options) -> Options:
    """Without a split there is nothing to reduce."""
    return {k: v for k, v in options.items() if k != "reduction" or options["split_k"] != 1}


FAMILY = Family(
    operation=GEMM,
    variants=("streamed", "multi_d", "batched", "grouped", "fp8", "linear", "gated"),
    general={},
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m"),
        Parameter("tile_n"),
        Parameter("tile_k", default=64),
        Parameter("swap", default=False, choices=(False, True)),
        Parameter("consumers", default=2, choices=(1, 2)),
        Parameter("ping_pong", default=False, choices=(False, True)),
        Parameter("cluster_m", default=1),
        Parameter("cluster_n", default=1),
        Parameter("stages", default="full", words=("full", "half")),
    ),
    options=(
        Parameter("split_k", default=1, most=256),
        Parameter("reduction", default="two_stage", choices=REDUCTIONS),
        Parameter("order", default=16, most=1024),
        Parameter("pdl", default=False, choices=(False, True)),
        Parameter("lookahead", default=96, most=4096),
        Parameter("evict_first", default=False, choices=(False, True)),
    ),
    rules=(
        wgmma_shape,
        tile_depth,
        promoted_steps,
        swapped_variant,
        transposed_operand,
        two_consumers,
        multicast,
        gated_halves,
        registers,
        stage_count,
        shared_memory,
    ),
    spell=spell,
    resolve=lambda point: vars(block_for(point)),
    tiling=tiling,
    template_values=template_values,
    dynamic_shared_bytes=lambda point: Block(**point).shared_bytes,
    essential_options=essential_options,
    repeatable=lambda options: options.get("reduction") != "atomic",
    estimate=estimate,
    estimates_arrays=True,
    # Every tile adds the steps of K in the same order, unless K is split.
    summation=lambda point, options: "in order" if options.get("split_k", "1") == "1" else None,
)
