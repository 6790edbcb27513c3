"""The hopper_experts family: one persistent kernel gathers tokens and computes both products."""

from dataclasses import dataclass, replace
from typing import Any

from gemmery.authoring import EXPERTS, Family, Parameter, Point, Tiling, Wgmma
from gemmery.codegen.sm90_stages import (
    MOST_STAGES,
    SHARED_BYTES_OF_TWO,
    stage_count,
    why_stages_fail,
)
from gemmery.quantization.formats import FORMATS, RECORD_DEPTH

OTHER_REGISTERS = 40  # that a consumer needs besides its matrices
UNPACKING_REGISTERS = 36


@dataclass(frozen=True)
class Block:
    """What one thread block needs."""

    weights: str
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int

    @property
    def is_packed(self) -> bool:
        return self.weights in FORMATS

    @property
    def consumers(self) -> int:
        return self.tile_n // 128

    @property
    def gather_warps(self) -> int:
        """A wide tile has many lines to gather in each step."""
        return 4 if self.tile_m > 96 else 2

    @property
    def producers(self) -> int:
        """The warpgroups that hold the gathering warps and two more."""
        return self.gather_warps // 2

    @property
    def depth(self) -> int:
        return RECORD_DEPTH if self.is_packed else self.tile_k

    @property
    def widths(self) -> list[int]:
        """The numbers of tokens for which there is a main loop."""
        narrower = (16, 32, 64, 128) if self.is_packed else range(8, self.tile_m, 8)
        return [*(width for width in narrower if width < self.tile_m), self.tile_m]

    @property
    def shared_bytes(self) -> int:
        piece = FORMATS[self.weights].record_bytes if self.is_packed else 64 * self.depth * 2
        stage = -(-self.tile_n // 64 * piece // 1024) * 1024 + self.tile_m * self.depth * 2
        return self.stages * (stage + 16) + 4 * self.consumers * 1152 + 4 * (32 + 24)

    @property
    def needed_registers(self) -> int:
        return self.tile_m + OTHER_REGISTERS + UNPACKING_REGISTERS * self.is_packed

    @property
    def producer_registers(self) -> int:
        return 56 if self.tile_m > 64 and self.gather_warps == 2 else 40

    def launched_registers(self, blocks: int) -> int:
        return 512 // (blocks * (self.consumers + self.producers)) // 8 * 8

    def most_registers(self, blocks: int) -> int:
        """What a consumer can have, once the producers have given up what they do not need."""
        launched = self.launched_registers(blocks)
        shared = launched * self.consumers + (launched - self.producer_registers) * self.producers
        return min(shared // self.consumers // 8 * 8, 248)

    @property
    def resident_blocks(self) -> int:
        fits_twice = self.needed_registers <= self.most_registers(2)
        return 2 if fits_twice and self.shared_bytes <= SHARED_BYTES_OF_TWO else 1

    @property
    def consumer_registers(self) -> int:
        """What setmaxnreg gives a consumer, or 0 where an even share of the registers is enough."""
        launched = self.launched_registers(self.resident_blocks)
        is_enough = launched >= min(self.needed_registers + 24, 248)
        return 0 if is_enough else self.most_registers(self.resident_blocks)


def block_for(point: Point) -> Block:
    sizes = (point[name] for name in ("tile_m", "tile_n", "tile_k", "stages"))
    block = Block(point["operation"].variant_values["weights"], *sizes)
    stages = stage_count(point["stages"], lambda n: replace(block, stages=n).shared_bytes)
    return replace(block, stages=stages)


def whole_units(tile_m: int) -> str | None:
    return f"tile_m={tile_m} is not a multiple of 16" if tile_m % 16 else None


def registers(**point: Any) -> str | None:
    block = block_for(point)
    if block.needed_registers > (most := block.most_registers(1)):
        return f"a consumer needs about {block.needed_registers} registers, and has {most}"
    return None


def shared_memory(**point: Any) -> str | None:
    block = block_for(point)
    return why_stages_fail(block.stages, block.shared_bytes)


def resolve(point: Point) -> Point:
    block = block_for(point)
    return {**point, "stages": block.stages, "tile_k": block.depth}


def template_values(point: Point) -> dict[str, object]:
    block = block_for(point)
    wgmmas = [Wgmma(width, point["dtype"], block.is_packed) for width in block.widths]
    return {"block": block, "wgmmas": wgmmas, "format": FORMATS.get(block.weights)}


def tiling(point: Point) -> Tiling:
    block = block_for(point)
    tile = (block.tile_m, block.tile_n, block.depth)
    return Tiling(tile, threads=128 * (block.consumers + block.producers), persistent=True)


FAMILY = Family(
    operation=EXPERTS,
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_m", default=128, most=208),
        Parameter("tile_n", default=256, choices=(128, 256, 384)),
        Parameter("tile_k", default=64, choices=(64, 128, 256)),
        Parameter("stages", default="full", words=("full", "half"), most=MOST_STAGES),
    ),
    options=(
        Parameter("order", default=16, most=1024),
        Parameter("pdl", default=True, choices=(False, True)),
        Parameter("lookahead", default=48, most=4096),
        Parameter("copy_tokens", default=False, choices=(False, True)),
        Parameter("evict_first", default=True, choices=(False, True)),
    ),
    rules=(whole_units, registers, shared_memory),
    resolve=resolve,
    spell=lambda point: "hopper_{tile_m}x{tile_n}x{tile_k}_s{stages}".format(**point),
    template_values=template_values,
    dynamic_shared_bytes=lambda point: block_for(point).shared_bytes,
    tiling=tiling,
    # Each product is summed along K in order, and then each token's slots in order.
    summation=lambda point, options: "in order",
)
