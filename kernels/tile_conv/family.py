"""The tile_conv family: the portable tile GEMM, with a loader that reads A through the window.

tile_m counts output pixels, and tile_n output channels. It takes every call, on any GPU.
"""

from gemmery.authoring import ARCHS, CONV, Family, Parameter, Point, Tiling

SIDES = (64, 128)


def shared_bytes(point: Point) -> int:
    """One step of both operands, or 32 by 32 sums of each warp on their way to the output."""
    return int(max(2 * (point["tile_m"] + point["tile_n"]) * point["tile_k"], 4 * 32 * 32 * 4))


def tiling(point: Point) -> Tiling:
    tile = (point["tile_m"], point["tile_n"], point["tile_k"])
    return Tiling(tile, (2, 2, 1), (32, 32, 16), 256 if point["arch"].kind == "amd" else 128)


FAMILY = Family(
    operation=CONV,
    archs=tuple(name for name in ARCHS if name != "cpu"),
    general={},
    parameters=(
        Parameter("tile_m", default=128, choices=SIDES),
        Parameter("tile_n", default=128, choices=SIDES),
        Parameter("tile_k", default=32, choices=(32, 64)),
    ),
    tiling=tiling,
    template_values=lambda point: {"shared_bytes": shared_bytes(point)},
    dynamic_shared_bytes=lambda p: shared_bytes(p) if p["arch"].kind == "nvidia" else 0,
    spell=lambda point: "tile_{tile_m}x{tile_n}x{tile_k}".format(**point),
)
