"""How far a result may lie from the reference."""

from dataclasses import dataclass

# Half a last place, and half the smallest step where that is above fp32's.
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
    """|out - ref| may reach relative * |ref| + absolute."""

    relative: float
    absolute: float

    @classmethod
    def one_rounding(cls, dtype: str, relative: float = 0, absolute: float = 0) -> "Tolerance":
        """Rounding to that type, on top of the computation's own error."""
        half_a_place, underflow = _ROUNDING.get(dtype, (0, 0))  # an integer is not rounded
        return cls(half_a_place + relative, absolute + underflow)
