"""The formats that kernels take. kernels/common/packed.hpp describes their layout."""

from typing import NamedTuple

TILE_ROWS, RECORD_DEPTH = 64, 128
FACTOR_BYTES = 4 * TILE_ROWS
_CPP_CODES = {"int4": "kUnsigned4", "int8": "kSigned8", "e4m3": "kE4m3", "e2m1": "kE2m1"}
_CPP_SCALES = {
    "": "kNoScale", "fp16": "kFp16AndZero", "e8m0": "kE8m0", "e4m3": "kE4m3Scale",
    "fp32": "kFp32Scale",
}  # fmt: skip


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
        of_a_group = {"": 0, "fp16": 3, "fp32": 4}.get(self.scale, 1)
        return TILE_ROWS * (RECORD_DEPTH * self.bits // 8 + RECORD_DEPTH // self.group * of_a_group)

    @property
    def cpp_type(self) -> str:
        names = (f"gemmery::packed::{x}" for x in (_CPP_CODES[self.code], _CPP_SCALES[self.scale]))
        return f"gemmery::packed::Format<{', '.join(names)}, {self.group}>"

    def packed_shape(self, n: int, k: int) -> tuple[int, int]:
        return -(-n // TILE_ROWS), FACTOR_BYTES + -(-k // RECORD_DEPTH) * self.record_bytes


FORMATS = {
    **{f"int4_g{group}": Format("int4", "fp16", group) for group in (128, 64, 32)},
    "int8": Format("int8"),
    "fp8": Format("e4m3"),
    **{f"fp8_g{group}": Format("e4m3", "fp32", group) for group in (128, 32)},
    "mxfp4": Format("e2m1", "e8m0", 32),
    "nvfp4": Format("e2m1", "e4m3", 16),
}
