"""The hopper_attention family: TMA producers, and wgmma consumers that overlap their softmax."""

import math
from typing import Any

from gemmery.authoring import ARCHS, ATTENTION, Family, Parameter, Point, Tiling, Wgmma

ROWS = 64  # of one consumer warpgroup
SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
MOST_STAGES = 8
BOOKKEEPING = 2048  # bytes of shared memory, for barriers and the descriptions of work
# Registers of a consumer thread and a producer thread, by the number of consumer warpgroups.
REGISTERS = {1: (255, 0), 2: (232, 40), 3: (160, 32)}
OTHER_REGISTERS = 28  # that a consumer needs besides its matrices


def shared_bytes(
    head_dim: int, tile_q: int, tile_k: int, stages: int, query_stages: int = 1
) -> int:
    """The rings of queries, keys and values, in slabs of 64 columns, and then the small things."""
    line = 128 * math.ceil(head_dim / 64)
    return line * (query_stages * tile_q + 2 * stages * tile_k) + BOOKKEEPING


def head_dim_of(operation: Any) -> int:
    return int(operation.variant_values["head_dim"])


def resolve(point: Point) -> Point:
    if point["stages"] != "auto":
        return point
    sizes = head_dim_of(point["operation"]), point["tile_q"], point["tile_k"]
    fitting = (n for n in range(1, MOST_STAGES + 1) if shared_bytes(*sizes, n) <= SHARED_BYTES)
    return {**point, "stages": max(fitting, default=1)}


def sizes_of(point: Point) -> tuple[int, int, int, int]:
    head_dim = head_dim_of(point["operation"])
    return head_dim, point["tile_q"], point["tile_k"], resolve(point)["stages"]


def query_stages(point: Point) -> int:
    """The next tile's queries are loaded early, if there is room."""
    return 2 if shared_bytes(*sizes_of(point), 2) <= SHARED_BYTES else 1


def shared_bytes_of(point: Point) -> int:
    return shared_bytes(*sizes_of(point), query_stages(point))


def whole_steps(tile_k: int) -> str | None:
    return f"tile_k={tile_k} is not a multiple of 16" if tile_k % 16 else None


def turns(tile_q: int, ping_pong: bool) -> str | None:
    return "ping_pong needs a tile_q of 128 or more" if ping_pong and tile_q == ROWS else None


def registers(operation: Any, tile_q: int, tile_k: int, overlap: bool) -> str | None:
    weights = tile_k // 4 if overlap else 0
    needed = head_dim_of(operation) // 2 + tile_k // 2 + weights + OTHER_REGISTERS
    available = REGISTERS[tile_q // ROWS][0]
    if needed > available:
        return f"a {tile_q}x{tile_k} tile needs about {needed} registers, and has {available}"
    return None


def shared_memory(**point: Any) -> str | None:
    if (needed := shared_bytes_of(point)) > SHARED_BYTES:
        return f"it needs {needed} bytes of shared memory, and a block has {SHARED_BYTES}"
    return None


def spell(point: Point) -> str:
    tiles = "hopper_{tile_q}x{tile_k}_s{stages}".format(**point)
    flags = [name.replace("_", "") for name in ("overlap", "ping_pong") if point[name]]
    return "_".join([tiles, *flags])


def template_values(point: Point) -> dict[str, object]:
    consumers = point["tile_q"] // ROWS
    return {
        "scores": Wgmma(point["tile_k"], point["dtype"]),
        "values": Wgmma(head_dim_of(point["operation"]), point["dtype"], a_in_registers=True),
        "consumers": consumers,
        "query_stages": query_stages(point),
        "registers": REGISTERS[consumers],
        "shared_bytes": shared_bytes_of(point),
    }


def tiling(point: Point) -> Tiling:
    """setmaxnreg works on whole warpgroups, so the three producers are joined by an idle warp."""
    consumers = point["tile_q"] // ROWS
    threads = 128 * consumers + (128 if consumers > 1 else 96)
    tile = (point["tile_q"], head_dim_of(point["operation"]), point["tile_k"])
    return Tiling(tile, threads=threads, persistent=True)


FAMILY = Family(
    operation=ATTENTION,
    archs=("sm_90a",),
    parameters=(
        Parameter("tile_q", default=128, choices=(64, 128, 192)),
        Parameter("tile_k", default=128, most=256),
        Parameter("stages", default=2, words=("auto",), most=MOST_STAGES),
        Parameter("overlap", default=True, choices=(False, True)),
        Parameter("ping_pong", default=False, choices=(False, True)),
    ),
    options=(Parameter("splits", default="auto", words=("auto",), most=256),),
    rules=(whole_steps, turns, registers, shared_memory),
    resolve=resolve,
    spell=spell,
    template_values=template_values,
    dynamic_shared_bytes=shared_bytes_of,
    tiling=tiling,
)
