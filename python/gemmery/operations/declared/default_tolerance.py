"""The default tolerance, for an operation of which only the reference is known."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gemmery.calls.expressions import evaluate
from gemmery.contracts.checker import OperationError
from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.declared.functions import bound
from gemmery.operations.declared.tensors import Tensor
from gemmery.runtime.dtypes import DTYPES

_FEW = 64  # so few results may all be small by chance, though the terms that made them are not
_NUDGE, _NUDGES = 2.0**-24, 2
_PATTERN = 4099
_EXACT_BELOW = 2**22  # sums of whole numbers that end below this are exact in fp32


@dataclass
class MeasuredReference:
    """Calls a reference, and keeps the tolerances that suit the results that it gave last.

    The reference may use NumPy or PyTorch.
    """

    reference: Callable[..., Any]
    tensors: Sequence[Tensor]
    derived: Mapping[str, Callable[[Mapping[str, Any]], float]]  # further arguments, from the rest
    # By dtype, the tolerances of some of the outputs.
    stated: Mapping[str, Mapping[str, Tolerance]] = field(default_factory=dict)
    _last: dict[str, Tolerance] = field(default_factory=dict)

    def tolerances(self, dtype: str) -> Mapping[str, Tolerance]:
        return {**self._last, **self.stated.get(dtype, {})}

    def with_derived(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {**{name: derive(arguments) for name, derive in self.derived.items()}, **arguments}

    def __call__(self, **arguments: Any) -> tuple[Any, ...]:
        arguments = self.with_derived(arguments)
        tensors = [
            replace(tensor, dtype=tensor.dtype or arguments["dtype"])
            for tensor in self.tensors
            if tensor.role == "out" or arguments[tensor.name] is not None
        ]
        shapes = {t: [evaluate(x, arguments) for x in t.shape] for t in tensors}
        outputs = [tensor for tensor in tensors if tensor.role != "in"]
        inputs = [shape for tensor, shape in shapes.items() if tensor.role != "out"]
        has_few = any(_is_float(t) and math.prod(shapes[t]) < _FEW for t in outputs)
        # These come first, since a reference may work in place.
        nudged = [self._results(_nudged(tensors, arguments, i)) for i in range(_NUDGES * has_few)]
        results = self._results(arguments)
        self._last = {}
        for index, (output, result) in enumerate(zip(outputs, results, strict=False)):
            if _is_float(output):
                moves = [_root_mean_square(each[index] - result) / _NUDGE for each in nudged]
                self._last[output.name] = _tolerance(tensors, output, result, inputs, moves)
        return results

    def _results(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """Calls the reference. A result that is a single number becomes a tensor of one element."""
        if (returned := bound(self.reference, arguments)()) is None:
            raise OperationError("its reference returns nothing; it must return the outputs")
        results = returned if isinstance(returned, tuple) else (returned,)
        arrays = (x if _is_pytorchs(x) else np.asarray(x) for x in results)
        return tuple(x if x.ndim else x.reshape(1) for x in arrays)


def _nudged(tensors: Sequence[Tensor], arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Perturbs the inputs. The change in the results shows how large cancelling terms are."""
    random, nudged = np.random.default_rng(seed), dict(arguments)
    for tensor in (each for each in tensors if each.role != "out"):
        values = arguments[tensor.name]
        if _is_float(tensor):
            factors = np.resize(1 + _NUDGE * random.standard_normal(_PATTERN), values.shape)
            nudged[tensor.name] = values * (
                values.new_tensor(factors) if _is_pytorchs(values) else factors
            )
        else:
            nudged[tensor.name] = values * True  # a copy, of the same type
    return nudged


def _tolerance(
    tensors: Sequence[Tensor],
    output: Tensor,
    result: Any,
    inputs: Sequence[Sequence[int]],
    moves: Sequence[float],
) -> Tolerance:
    """The error of a sum grows with the root of its length, and with its typical size."""
    finite = _finite(result)
    most = max(map(math.prod, inputs), default=1)
    # A jump in the function makes a nudge's move huge, so it counts for no more than a sum.
    size = max(_root_mean_square(finite), *(min(x, 4 * math.sqrt(most)) for x in moves), 0)
    lines = [max(shape) for shape in inputs if len(shape) > 1]
    length = max(most / max(math.prod(result.shape), 1), *lines, min(size * size, most))
    floats = {tensor.dtype for tensor in tensors if _is_float(tensor)}
    unit = 2.0**-49 if floats == {"fp64"} else 2.0**-20
    # A kernel for 16-bit inputs may round what it holds on the way to that type too.
    read = {tensor.dtype for tensor in tensors if tensor.role != "out"}
    narrow = floats if "fp32" not in read else read
    roundings = (Tolerance.one_rounding(x).relative for x in ("fp16", "bf16") if x in narrow)
    coarse = max(roundings, default=0)
    absolute = size * (unit * (16 + math.sqrt(length)) + 4 * coarse)
    dtype = str(output.dtype)
    if bool(((finite.round() == finite) & (abs(finite) < _EXACT_BELOW)).all()):
        # However long a sum of whole numbers is, a term that it drops then shows.
        return Tolerance.one_rounding(dtype, absolute=min(absolute, 0.25))
    # A rounded factor, as in silu(a) * b, moves a result in proportion to its own size.
    return Tolerance.one_rounding(dtype, 4 * unit + coarse, absolute)


def _is_float(tensor: Tensor) -> bool:
    return DTYPES[str(tensor.dtype)].is_float


def _is_pytorchs(values: Any) -> bool:
    return hasattr(values, "new_tensor")


def _finite(values: Any) -> Any:
    values = values.double() if _is_pytorchs(values) else values.astype(np.float64, copy=False)
    is_finite = abs(values) < math.inf
    return values.reshape(-1) if is_finite.all() else values[is_finite]


def _root_mean_square(values: Any) -> float:
    finite = _finite(values)
    return math.sqrt(float(finite @ finite) / max(len(finite), 1))
