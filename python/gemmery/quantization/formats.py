"""The formats that kernels take. kernels/common/packed.hpp describes their layout."""

from typing import NamedTuple

TILE_ROWS, RECORD_DEPTH = 64, 128
FACTOR_BYTES = 4 * TILE_ROWS


class Format(NamedTuple):
    code: str  # int4, int8, e4m3 or e2m1
    scale: str = ""  # the type of each group's scale, if there are groups
    group: int = RECORD_DEPTH

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "e2m1") else 8

    @property
    def record_bytes(self) -> int:
        """The size of one tile's codes and scales for RECORD_DEPTH of K."""
        # An fp16 scale has a byte beside it for the zero point.
        of_a_group = {"": 0, "fp16": 3}.get(self.scale, 1)
        return TILE_ROWS * (RECORD_DEPTH * self.bits // 8 + RECORD_DEPTH // self.group * of_a_group)

    def packed_shape(self, n: int, k: int) -> tuple[int, int]:
        return -(-n // TILE_ROWS), FACTOR_BYTES + -(-k // RECORD_DEPTH) * self.record_bytes


FORMATS = {
    **{f"int4_g{group}": Format("int4", "fp16", group) for group in (128, 64, 32)},
    "int8": Format("int8"),
    "fp8": Format("e4m3"),
    "mxfp4": Format("e2m1", "e8m0", 32),
    "nvfp4": Format("e2m1", "e4m3", 16),
}
