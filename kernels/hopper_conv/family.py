"""The hopper_conv family: the Hopper GEMM, with a producer that reads A through TMA's im2col mode.

tile_m counts output pixels, and tile_n output channels.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

from gemmery.authoring import ARCHS, CONV, Family, Options, Parameter, Point, Tiling, Wgmma

SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
MOST_STAGES = 16
MOST_ACCUMULATORS = 192
SPARE_REGISTERS = 160  # for a consumer's accumulators, and the outputs that it holds


@dataclass(frozen=True)
class Block:
    """What one thread block needs. Its rows and columns are wgmma's."""

    tile_m: int
    tile_n: int
    swap: bool
    consumers: int
    ping_pong: bool
    stages: int

    @property
    def rows(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def row_unit(self) -> int:
        return 64 if self.ping_pong else 64 * self.consumers

    @property
    def accumulators(self) -> int:
        return self.rows // self.row_unit * self.columns // 2

    @property
    def consumer_registers(self) -> int:
        return 232 if self.consumers == 2 and self.accumulators > 64 else 0

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.consumer_registers else 32)

    @property
    def chunks(self) -> int:
        return self.rows // self.row_unit * -(-self.columns // 64)

    @property
    def held_chunks(self) -> int:
        if self.ping_pong or self.consumers == 1 or self.accumulators <= 32:
            return 0
        return min(self.chunks, max(SPARE_REGISTERS - self.accumulators, 0) // 16)

    def bytes_with(self, buffers: int) -> int:
        warps = 4 * self.consumers
        stages = self.stages * (128 * (self.tile_m + self.tile_n) + 16)
        return stages + warps * (buffers * 32 * min(self.columns, 64) + 8) + 16

    @property
    def staging_buffers(self) -> int:
        counts = range(1, self.chunks + 1)
        return max((n for n in counts if self.bytes_with(n) <= SHARED_BYTES), default=1)

    @property
    def shared_bytes(self) -> int:
        return self.bytes_with(self.staging_buffers)


def block_of(point: Point) -> Block:
    """Turns `stages: full` into as many as fit."""
    block = Block(**{field.name: point[field.name] for field in fields(Block)})
    if point["stages"] != "full":
        return block
    blocks = [replace(block, stages=n) for n in range(MOST_STAGES, 1, -1)]
    return next((each for each in blocks if each.bytes_with(1) <= SHARED_BYTES), blocks[-1])


def tile_shape(**point: Any) -> str | None:
    block = block_of(point)
    if block.ping_pong and block.consumers != 2:
        return "ping_pong needs two consumers"
    if block.rows % block.row_unit or block.columns % (16 if block.columns < 64 else 8):
        return f"wgmma cannot cover {block.rows} rows and {block.columns} columns"
    if block.accumulators > MOST_ACCUMULATORS:
        return f"a thread would hold {block.accumulators} accumulators, of {MOST_ACCUMULATORS}"
    if block.stages < 2 or block.shared_bytes > SHARED_BYTES:
        return f"{block.stages} stages are fewer than 2, or do not fit in shared memory"
    return None


def multicast(tile_m: int, tile_n: int, cluster_m: int, cluster_n: int) -> str | None:
    if tile_m % (8 * cluster_n) or tile_n % (8 * cluster_m):
        return f"a {cluster_m}x{cluster_n} cluster cannot load this tile in slices of 8 lines"
    return None


def spell(point: Point) -> str:
    name = "hopper_{tile_m}x{tile_n}_s{stages}_c{cluster_m}x{cluster_n}_w{consumers}"
    flags = [key.replace("_", "") for key in ("ping_pong", "swap", "grouped") if point[key]]
    return "_".join([name.format(**point), *flags])


def template_values(point: Point) -> dict[str, object]:
    block = block_of(point)
    return {"block": block, "wgmma": Wgmma(block.columns, point["dtype"])}


def tiling(point: Point) -> Tiling:
    tile = (point["tile_m"], point["tile_n"], 64)
    return Tiling(tile, threads=block_of(point).threads, persistent=True)


def essential_options(options: Options) -> Options:
    return {k: v for k, v in options.items() if k != "reduction" or options["split_k"] != 1}


def switch(name: str) -> Parameter:
    return Parameter(name, default=False, choices=(False, True))


FAMILY = Family(
    operation=CONV,
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m", most=256),
        Parameter("tile_n", most=256),
        *map(switch, ("swap", "ping_pong", "grouped")),
        Parameter("consumers", default=2, choices=(1, 2)),
        Parameter("cluster_m", default=1, choices=(1, 2, 4)),
        Parameter("cluster_n", default=1, choices=(1, 2)),
        Parameter("stages", default="full", words=("full",), most=MOST_STAGES),
    ),
    options=(
        Parameter("split_k", default=1, most=256),
        Parameter("reduction", default="two_stage", choices=("two_stage", "stream_k", "cluster")),
        Parameter("order", default=8, most=1024),
        switch("pdl"),
    ),
    rules=(multicast, tile_shape),
    spell=spell,
    resolve=lambda point: {**point, "stages": block_of(point).stages},
    tiling=tiling,
    template_values=template_values,
    dynamic_shared_bytes=lambda point: block_of(point).shared_bytes,
    essential_options=essential_options,
)
