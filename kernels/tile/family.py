"""The tile family: one portable kernel, with Composable Kernel's parameters, rules and names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemmery.authoring import ARCHS, FP8, GEMM, Arch, Family, Gemm, Parameter, Point, Tiling

_FOUR_WARPS = ((1, 4, 1), (2, 2, 1), (4, 1, 1))
WARP_LAYOUTS = {"amd": _FOUR_WARPS, "nvidia": (*_FOUR_WARPS, (2, 4, 1), (4, 2, 1))}
WARP_TILES = ((32, 32, 8), (32, 32, 16), (16, 16, 16), (16, 16, 32))
FP8_WARP_TILES = ((32, 32, 16), (32, 32, 32), (16, 16, 32), (16, 16, 64))
GFX950_FP8_WARP_TILES = (*FP8_WARP_TILES, (16, 16, 128), (32, 32, 64))
SINGLE_BUFFERED = ("mem", "compv3")
BYTES_IN_FLIGHT = 32 << 10  # what `mem` aims at, for each block


@dataclass(frozen=True)
class Block:
    """What one thread block needs, for a point of the sweep."""

    point: Point

    @property
    def arch(self) -> Arch:
        arch: Arch = self.point["arch"]
        return arch

    @property
    def warps(self) -> int:
        return int(self.point["warp_m"] * self.point["warp_n"])

    @property
    def stage_bytes(self) -> int:
        p = self.point
        lines = p["tile_m"] + (0 if p["operation"].preshuffle else p["tile_n"])
        return int(lines * p["tile_k"] * element_bytes(p["dtype"]))

    @property
    def buffers(self) -> int:
        if self.point["pipeline"] != "comp_async":
            return 1 if self.point["pipeline"] in SINGLE_BUFFERED else 2
        wanted = 3 if self.stage_bytes >= 32 << 10 else 4
        return min(wanted, self.arch.shared_bytes // self.stage_bytes)

    @property
    def prefetch(self) -> int:
        return min(max(BYTES_IN_FLIGHT // self.stage_bytes, 2), 4)

    @property
    def promotes(self) -> bool:
        return promotes(self.point["operation"], self.point["dtype"], self.arch)

    @property
    def side(self) -> int:
        return int(self.point["warp_tile_n"]) if self.arch.kind == "amd" else 16

    @property
    def shuffle_columns(self) -> int:
        """The columns that cshuffle stages at once: as many as fit in the buffers, up to 64."""
        if self.point["epilogue"] != "cshuffle":
            return 0
        own = self.point["tile_n"] // self.point["warp_n"]
        room = self.buffers * self.stage_bytes // (self.warps * self.side * 4)
        return max([self.side, *(n for n in (32, 64) if own % n == 0 and n <= room)])

    @property
    def shared_bytes(self) -> int:
        shuffled = self.warps * self.side * self.shuffle_columns * 4
        return max(self.buffers * self.stage_bytes, shuffled)


def element_bytes(dtype: str) -> int:
    return 1 if dtype in FP8 else 2


def promotes(operation: Gemm, dtype: str, arch: Arch) -> bool:
    """Whether steps accumulate apart. MFMA adds in full fp32, so AMD needs that only for scales."""
    return operation.promotes(dtype) and (arch.kind == "nvidia" or "block" in operation.scales)


def triple(*values: int) -> str:
    return "x".join(map(str, values))


def fp8_instruction(arch: Arch, dtype: str) -> str | None:
    return f"{arch.name} has no fp8 instruction" if dtype in FP8 and not arch.fp8 else None


def warp_layout(arch: Arch, warp_m: int, warp_n: int, warp_k: int) -> str | None:
    if (warp_m, warp_n, warp_k) in WARP_LAYOUTS[arch.kind]:
        return None
    allowed = ", ".join(triple(*each) for each in WARP_LAYOUTS[arch.kind])
    return f"{arch.name} has no warp layout {triple(warp_m, warp_n, warp_k)}, only {allowed}"


def warp_tile(
    arch: Arch, dtype: str, warp_tile_m: int, warp_tile_n: int, warp_tile_k: int
) -> str | None:
    shape = (warp_tile_m, warp_tile_n, warp_tile_k)
    for_fp8 = GFX950_FP8_WARP_TILES if arch.name == "gfx950" else FP8_WARP_TILES
    table = for_fp8 if dtype in FP8 else WARP_TILES
    if shape in table:
        return None
    if shape in ((4, 64, 16), (64, 4, 16)):
        return f"the warp tile {triple(*shape)} is not implemented"
    allowed = ", ".join(triple(*each) for each in table)
    return f"{arch.name} has no {dtype} warp tile {triple(*shape)}, only {allowed}"


def whole_repeats(
    tile_m: int, tile_n: int, warp_m: int, warp_n: int, warp_tile_m: int, warp_tile_n: int,
    warp_tile_k: int,
) -> str | None:  # fmt: skip
    """Taking warp_tile_k makes this rule run after `warp_tile`, whose message says more."""
    for name, tile, unit in (
        ("tile_m", tile_m, warp_m * warp_tile_m),
        ("tile_n", tile_n, warp_n * warp_tile_n),
    ):
        if tile % unit:
            return f"{name}={tile} is not a multiple of its warps times their tile, {unit}"
    return None


def tile_depth(arch: Arch, dtype: str, tile_k: int, warp_tile_k: int) -> str | None:
    unit = max(warp_tile_k, 32 // element_bytes(dtype) if arch.kind == "nvidia" else 8)
    return f"tile_k={tile_k} is not a multiple of {unit}" if tile_k % unit else None


def promoted_steps(arch: Arch, operation: Gemm, dtype: str, tile_k: int) -> str | None:
    if promotes(operation, dtype, arch) and 128 % tile_k:
        return f"sums are promoted at least every 128 of K, which tile_k={tile_k} does not divide"
    return None


def async_copies(arch: Arch, operation: Gemm, pipeline: str) -> str | None:
    if pipeline == "comp_async" and arch.kind != "nvidia":
        return "comp_async is implemented only on NVIDIA"
    if pipeline == "comp_async" and operation.multi_abd:
        return "comp_async bypasses the registers, in which multi-ABD combines its inputs"
    return None


def preshuffled(
    operation: Gemm, tile_m: int, tile_n: int, tile_k: int, warp_tile_n: int, warp_tile_k: int,
    pipeline: str,
) -> str | None:  # fmt: skip
    if bool(operation.preshuffle) != (pipeline == "preshufflev2"):
        return "the preshuffle variant and the pipeline preshufflev2 go only with each other"
    if operation.preshuffle and operation.preshuffle != (warp_tile_n, warp_tile_k):
        return f"B is preshuffled for another warp tile than {triple(warp_tile_n, warp_tile_k)}"
    if operation.preshuffle and (min(tile_m, tile_n) < 64 or tile_k < 32):
        return "a preshuffled tile is at least 64x64x32"
    return None


def shared_memory(
    arch: Arch, operation: Gemm, dtype: str, tile_m: int, tile_n: int, tile_k: int, pipeline: str
) -> str | None:
    """Like Composable Kernel, this rule counts B even where it is preshuffled."""
    needed = (tile_m + tile_n) * tile_k * element_bytes(dtype)
    budget = arch.shared_bytes // (1 if pipeline in SINGLE_BUFFERED else 2)
    if needed > budget:
        return f"a buffer needs {needed} bytes, and {pipeline} has {budget} on {arch.name}"
    return None


def scheduler_fits(pipeline: str, scheduler: str) -> str | None:
    allowed = {"mem": ("intrawave", "interwave"), "preshufflev2": ("default",)}
    if scheduler not in allowed.get(pipeline, ("intrawave",)):
        return f"{pipeline} does not take the scheduler {scheduler}"
    return None


def streaming(operation: Gemm, persistent: bool) -> str | None:
    return "streamed input needs a persistent kernel" if operation.streamed > persistent else None


def spell(point: Point) -> str:
    return (
        "{pipeline}_{epilogue}_{scheduler}_{pad_m}_{pad_n}_{pad_k}_{persistent}_"
        "{tile_m}x{tile_n}x{tile_k}_{warp_m}x{warp_n}x{warp_k}_"
        "{warp_tile_m}x{warp_tile_n}x{warp_tile_k}"
    ).format(**point)


def tiling(point: Point) -> Tiling:
    def sides(prefix: str) -> Any:
        return tuple(point[f"{prefix}_{side}"] for side in "mnk")

    block = Block(point)
    threads = block.warps * (64 if block.arch.kind == "amd" else 32)
    return Tiling(
        sides("tile"), sides("warp"), sides("warp_tile"), threads, point["persistent"],
        block.buffers > 1,
    )  # fmt: skip


def summation(point: Point, options: Mapping[str, str]) -> str | None:
    """Name the parameters that decide which values of K meet in one matrix instruction."""
    names = ("tile_k", "warp_k", "warp_tile_m", "warp_tile_n", "warp_tile_k", "pipeline")
    is_whole = options.get("split_k", "1") == "1"
    return " ".join(f"{name}={point[name]}" for name in names) if is_whole else None


def switch(name: str) -> Parameter:
    return Parameter(name, default=False, choices=(False, True))


FAMILY = Family(
    operation=GEMM,
    variants=(
        "streamed", "multi_d", "multi_abd", "batched", "grouped", "preshuffle", "fp8", "linear",
    ),
    general={"pad_m": True, "pad_n": True, "pad_k": True},
    archs=tuple(name for name in ARCHS if name != "cpu"),
    parameters=(
        *(Parameter(f"tile_{side}", most=2048) for side in "mnk"),
        Parameter("warp_m", default=2),
        Parameter("warp_n", default=2),
        Parameter("warp_k", default=1),
        Parameter("warp_tile_m", default=32),
        Parameter("warp_tile_n", default=32),
        Parameter("warp_tile_k", default=16),
        Parameter(
            "pipeline",
            default="compv3",
            choices=("mem", "compv3", "compv4", "comp_async", "preshufflev2"),
        ),
        Parameter("scheduler", default="intrawave", choices=("intrawave", "interwave", "default")),
        Parameter("epilogue", default="cshuffle", choices=("cshuffle", "default")),
        *map(switch, ("pad_m", "pad_n", "pad_k", "persistent")),
        Parameter("k_block_per_cu", default=1, most=8, in_name=False),
    ),
    options=(
        Parameter("split_k", default=1, most=256),
        Parameter("order", default=8, most=1024),
        Parameter("chiplets", default="auto", words=("auto",), most=64),
        Parameter("blocks", default="all", words=("all",), most=1 << 20),
    ),
    rules=(
        fp8_instruction,
        warp_layout,
        warp_tile,
        whole_repeats,
        tile_depth,
        promoted_steps,
        async_copies,
        preshuffled,
        shared_memory,
        scheduler_fits,
        streaming,
    ),
    spell=spell,
    tiling=tiling,
    template_values=lambda point: {"block": Block(point)},
    dynamic_shared_bytes=lambda p: Block(p).shared_bytes if p["arch"].kind == "nvidia" else 0,
    summation=summation,
)  # fmt: skip
