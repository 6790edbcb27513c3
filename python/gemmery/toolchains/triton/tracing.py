"""Numbers that record, as C++ conditions, what a Triton heuristic asks of them.

A release has no Python to run a heuristic. So it is run on sample calls during the build, and its
result holds for every call that meets the recorded conditions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "truediv": "(double({}) / {})",
    "floordiv": "gemmery::floor_div({}, {})",
    "mod": "gemmery::modulo({}, {})",
    "and": "({} & {})",
    "or": "({} | {})",
    "xor": "({} ^ {})",
    "lshift": "({} << {})",
    "rshift": "({} >> {})",
}


def _in_cpp(number: Any) -> str:
    if isinstance(number, Traced):
        return number.cpp
    return repr(number) if isinstance(number, float) else f"int64_t({int(number)})"


def plain(value: Any) -> Any:
    """Return a traced number's value, and record that it must be exactly that."""
    if not isinstance(value, Traced):
        return value
    value.conditions.append(f"{value.cpp} == {_in_cpp(value.value)}")
    return value.value


class Traced:
    """A number in a sample call, with the C++ that computes it in any call."""

    def __init__(self, value: float, cpp: str, conditions: list[str]) -> None:
        self.value, self.cpp, self.conditions = value, cpp, conditions

    def __bool__(self) -> bool:
        return bool(plain(operator.ne(self, 0)))

    def __index__(self) -> int:
        return int(plain(self))

    def __float__(self) -> float:
        return float(plain(self))

    def __hash__(self) -> int:
        return hash(plain(self))

    def __neg__(self) -> "Traced":
        return Traced(-self.value, f"(-{self.cpp})", self.conditions)

    def __pow__(self, other: Any) -> Any:
        return plain(self) ** plain(other)

    def __rpow__(self, other: Any) -> Any:
        return other ** plain(self)

    def bit_length(self) -> "Traced":
        cpp = f"existing::bit_length({self.cpp})"
        return Traced(int(self.value).bit_length(), cpp, self.conditions)


def _operator(name: str, spelling: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, Traced | int | float):
            return NotImplemented
        sides = (other, self) if is_reflected else (self, other)
        value = getattr(operator, f"__{name}__")(*(getattr(x, "value", x) for x in sides))
        return Traced(value, spelling.format(*map(_in_cpp, sides)), self.conditions)

    return method


for _name, _sign in _COMPARISONS.items():
    setattr(Traced, f"__{_name}__", _operator(_name, f"({{}} {_sign} {{}})"))
for _name, _spelling in _ARITHMETIC.items():
    setattr(Traced, f"__{_name}__", _operator(_name, _spelling))
    setattr(Traced, f"__r{_name}__", _operator(_name, _spelling, is_reflected=True))


class TracedTensor:
    """The parts of a PyTorch tensor that a heuristic can use."""

    def __init__(self, dtype: object, bits: int, shape: Sequence[Any], strides: Sequence[Any]):
        self.dtype, self.shape, self.ndim = dtype, tuple(shape), len(shape)
        self._bits, self._strides = bits, tuple(strides)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self._bits // 8
