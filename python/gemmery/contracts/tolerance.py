"""How far a result may lie from the reference."""

from dataclasses import dataclass

# Each type's unit roundoff, and half its smallest subnormal where that is larger than fp32's.
_ROUNDING = {
    "fp16": (2**-11, 2**-25),
    "bf16": (2**-8, 0),
    "fp32": (2**-24, 0),
    "fp64": (2**-53, 0),
    "e4m3": (2**-4, 2**-10),
    "e5m2": (2**-3, 2**-17),
    "e4m3fnuz": (2**-4, 2**-11),
    "e5m2fnuz": (2**-3, 2**-18),
}


@dataclass(frozen=True)
class Tolerance:
    """An element is right if |out - ref| <= relative * |ref| + absolute."""

    relative: float
    absolute: float

    @classmethod
    def one_rounding(cls, dtype: str, relative: float = 0, absolute: float = 0) -> "Tolerance":
        """The error of one rounding to `dtype`, added to the computation's own error."""
        roundoff, underflow = _ROUNDING.get(dtype, (0, 0))  # an integer is not rounded
        return cls(roundoff + relative, absolute + underflow)
