"""The hopper_quantized family: C transposed, with the weights as wgmma's register operand."""

from dataclasses import dataclass, replace
from typing import Any

from gemmery.authoring import QUANTIZED, Family, Options, Parameter, Point, Tiling, Wgmma
from gemmery.codegen.sm90_stages import (
    MOST_STAGES,
    SHARED_BYTES,
    SHARED_BYTES_OF_TWO,
    stage_count,
    why_stages_fail,
)

DEPTH = 128  # of a stage
WEIGHT_REGISTERS = 24  # for two batches, and the codes and scales that they come from
MOST_MATRIX_REGISTERS = {1: 200, 2: 200, 3: 96}  # by the number of consumers


@dataclass(frozen=True)
class Block:
    """What one thread block needs. A gated tile's tile_n counts the rows of both weights."""

    operation: Any
    tile_m: int
    tile_n: int
    consumers: int
    stages: int

    @property
    def rows(self) -> int:
        return self.tile_n // int(self.operation.b_tensors)

    @property
    def blocks(self) -> int:
        """The blocks of 64 rows that each consumer warpgroup has."""
        return self.tile_n // (64 * self.consumers)

    @property
    def matrix_registers(self) -> int:
        return self.blocks * (self.tile_m // 2 + WEIGHT_REGISTERS)

    @property
    def resident_blocks(self) -> int:
        """The blocks that fit on an SM. With two, the next launch can start beside this one."""
        few_registers = self.matrix_registers * self.consumers <= 112
        return 2 if few_registers and self.shared_bytes <= SHARED_BYTES_OF_TWO else 1

    @property
    def consumer_registers(self) -> int:
        """What setmaxnreg gives a consumer, or 0 where an even share of the registers is enough."""
        if self.consumers == 3 and self.matrix_registers > 64:
            return 152
        return 232 if self.consumers == 2 and self.matrix_registers > 96 else 0

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.consumer_registers else 32)

    @property
    def staging_buffers(self) -> int:
        chunks = self.rows // (64 * self.consumers) * -(-self.tile_m // 64)
        return 2 if chunks > 1 and self.bytes_with(2) <= SHARED_BYTES else 1

    @property
    def shared_bytes(self) -> int:
        return self.bytes_with(self.staging_buffers)

    def bytes_with(self, staging_buffers: int) -> int:
        warps, records = 4 * self.consumers, self.tile_n // 64 * self.operation.format.record_bytes
        stage = -(-int(records) // 1024) * 1024 + self.tile_m * DEPTH * 2
        staging = warps * staging_buffers * 16 * min(self.tile_m, 64) * 2
        return self.stages * stage + staging + 8 * (2 * self.stages + warps + 2)


def block_for(point: Point) -> Block:
    block = Block(*(point[name] for name in Block.__dataclass_fields__))
    stages = stage_count(point["stages"], lambda n: replace(block, stages=n).shared_bytes)
    return replace(block, stages=stages)


def wgmma_shape(operation: Any, tile_m: int, tile_n: int, consumers: int) -> str | None:
    if tile_m % 16:
        return f"tile_m={tile_m} is not a multiple of 16"
    if tile_n % (unit := 64 * consumers * operation.b_tensors):
        return f"tile_n={tile_n} is not a multiple of {unit}: 64 for each consumer and weight"
    return None


def registers(**point: Any) -> str | None:
    most = MOST_MATRIX_REGISTERS[point["consumers"]]
    if (needed := block_for(point).matrix_registers) > most:
        return f"accumulators and weights would take {needed} registers, of {most}"
    return None


def shared_memory(**point: Any) -> str | None:
    block = block_for(point)
    return why_stages_fail(block.stages, block.shared_bytes)


def spell(point: Point) -> str:
    return "hopper_{tile_m}x{tile_n}_s{stages}_w{consumers}".format(**point)


def template_values(point: Point) -> dict[str, object]:
    wgmma = Wgmma(point["tile_m"], point["dtype"], a_in_registers=True)
    return {"block": block_for(point), "wgmma": wgmma}


def tiling(point: Point) -> Tiling:
    block = block_for(point)
    return Tiling((block.tile_m, block.rows, DEPTH), threads=block.threads, persistent=True)


def essential_options(options: Options) -> Options:
    """Without a split there is nothing to reduce."""
    return {k: v for k, v in options.items() if k != "reduction" or options["split_k"] != 1}


def summation(point: Point, options: Options) -> str | None:
    return "in order" if options.get("split_k", "1") == "1" else None


FAMILY = Family(
    operation=QUANTIZED,
    variants=("linear", "gated"),
    general={},
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m", most=256),
        Parameter("tile_n", default=128, most=512),
        Parameter("consumers", default=2, choices=(1, 2, 3)),
        Parameter("stages", default="full", words=("full", "half"), most=MOST_STAGES),
    ),
    options=(
        Parameter("split_k", default=1, most=256),
        Parameter("reduction", default="two_stage", choices=("two_stage", "stream_k", "cluster")),
        Parameter("order", default=16, most=1024),
        Parameter("pdl", default=False, choices=(False, True)),
        Parameter("lookahead", default=96, most=4096),
        Parameter("evict_first", default=False, choices=(False, True)),
    ),
    rules=(wgmma_shape, registers, shared_memory),
    resolve=lambda point: {**point, "stages": block_for(point).stages},
    spell=spell,
    template_values=template_values,
    dynamic_shared_bytes=lambda point: block_for(point).shared_bytes,
    tiling=tiling,
    essential_options=essential_options,
    summation=summation,
)
