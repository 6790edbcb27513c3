"""Checks a declared operation's results with the functions that its author gave."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker, HardInputs, OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import FOR_ANY_OPERATION, Distribution
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.declared.default_tolerance import MeasuredReference
from gemmery.operations.declared.functions import PyTorch, bound
from gemmery.operations.declared.signature import DeclaredSignature
from gemmery.operations.pytorch import (
    pytorch_reaches,
    pytorch_stream,
    pytorch_tensor,
)
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

Tolerances = Tolerance | Mapping[str, Tolerance]  # for all the outputs, or by an output's name

_ROUND, _ODD, _LONG = (32, 64, 128, 256), (7, 37, 77, 203), (1096, 2056, 4099)
_TINY = (1, 2, 3, 8, 16)
_ANY = (*_TINY, *_ROUND, *_ODD, 136, 264)
_LEAST = (1, 2, 3, 4)  # for an operation with so many sizes that no other pool fits
_DRAWS = 200
_MOST_ELEMENTS, _MOST_POINTS = 1 << 17, 1 << 24  # for one tensor, and for the sizes' product


def widened(device: Device, view: View) -> Array:
    array = device.read(view)
    return array.astype(np.float64) if DTYPES[view.dtype].is_float else array


@dataclass
class DeclaredChecker(Checker):
    signature: DeclaredSignature
    reference: Callable[..., Any] | PyTorch
    tolerances: Tolerances | Callable[..., Tolerances]
    hardeners: tuple[Callable[..., Mapping[str, Array]], ...]
    own_edge_cases: tuple[Mapping[str, int], ...]
    distributions: tuple[Distribution, ...] = FOR_ANY_OPERATION
    is_users: bool = True

    @property
    def states_tolerance(self) -> bool:  # type: ignore[override]
        is_default = isinstance(getattr(self.tolerances, "__self__", None), MeasuredReference)
        return bool(self.tolerances) and not is_default

    def arguments(self, case: Case, inputs: Sequence[object]) -> dict[str, object]:
        """All that a reference or a baseline may ask for. An absent input is None."""
        signature = self.signature
        named: dict[str, object] = {t.name: None for t in signature.tensors if t.role != "out"}
        names = [tensor.name for tensor in signature.present(case) if tensor.role != "out"]
        named |= zip(names, inputs, strict=False)
        return {"dtype": case.dtype, **case.by_name, **signature.scalars_of(case), **named}

    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        if isinstance(self.reference, PyTorch) and pytorch_reaches(device):
            with pytorch_stream(device):
                tensors = (pytorch_tensor(device, view) for view in inputs)
                # Copies, since a reference may work in place.
                copies = [
                    t.clone() if t.itemsize == 8 or not t.is_floating_point() else t.double()
                    for t in tensors
                ]
                for view, result in zip(expected, self._results(case, copies), strict=True):
                    pytorch_tensor(device, view).copy_(result)
            return
        found = self.evaluate(device, case, [widened(device, view) for view in inputs])
        for view, result in zip(expected, found, strict=True):
            device.write(view, result)

    def evaluate(self, device: Device, case: Case, inputs: Sequence[Array]) -> Sequence[Array]:
        if not isinstance(self.reference, PyTorch):
            return [np.asarray(each) for each in self._results(case, inputs)]
        import torch

        place = "cuda" if device.kind != "cpu" and pytorch_reaches(device) else "cpu"
        found = self._results(case, [torch.from_numpy(each).to(place) for each in inputs])
        tensors = (torch.as_tensor(each).detach().cpu() for each in found)
        is_narrow = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2).__contains__
        return [(each.double() if is_narrow(each.dtype) else each).numpy() for each in tensors]

    def _results(self, case: Case, inputs: Sequence[object]) -> Sequence[Any]:
        function = (
            self.reference.function if isinstance(self.reference, PyTorch) else self.reference
        )
        returned = bound(function, self.arguments(case, inputs))()
        found = returned if isinstance(returned, tuple) else (returned,)
        names = [tensor.name for tensor in self.signature.tensors if tensor.role != "in"]
        if len(found) != len(names):
            raise OperationError(f"its reference returns {len(found)} values, for {names}")
        outputs = [each for each in self.signature.operands(case) if each.is_written]
        found = tuple(found[names.index(output.name)] for output in outputs)
        for output, result in zip(outputs, found, strict=True):
            if (shape := tuple(np.shape(result))) != output.shape:
                raise OperationError(
                    f"its reference gives {output.name} as {shape}, not {output.shape}"
                )
        return found

    def tolerance(self, case: Case, output: Operand) -> Tolerance | None:
        given = self.tolerances
        given = bound(given, self.arguments(case, ()))() if callable(given) else given
        if isinstance(given, Mapping) and output.name not in given:
            # By default a float may differ by a few roundings of the arithmetic that made it.
            error = 2**-49 if output.dtype == "fp64" else 2**-20
            is_float = DTYPES[output.dtype].is_float
            return Tolerance.one_rounding(output.dtype, error, error) if is_float else None
        tolerance = given[output.name] if isinstance(given, Mapping) else given
        if not isinstance(tolerance, Tolerance):
            raise OperationError(f"its tolerance for {output.name} is {tolerance!r}")
        return tolerance

    @property
    def hard_inputs(self) -> tuple[HardInputs, ...]:  # type: ignore[override]
        return tuple(map(self._hard_inputs_by, self.hardeners))

    def _hard_inputs_by(self, function: Callable[..., Mapping[str, Array]]) -> HardInputs:
        label = getattr(function, "__name__", "a function")

        def make(case: Case, inputs: Sequence[Array | None]) -> list[Array | None]:
            names = [each.name for each in self.signature.present(case) if each.role != "out"]
            changed = bound(function, self.arguments(case, inputs))()
            if not isinstance(changed, Mapping) or not changed.keys() <= set(names):
                raise OperationError(f"{label} must return a dict with some of the keys {names}")
            return [changed.get(name) for name in names]

        return HardInputs(label, make, lambda name: name in bound(function, {name: None}).keywords)

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        signature, pick = self.signature, random.Random(0).choice
        count = len(signature.sizes)

        def draws(*pools: Sequence[int]) -> Iterator[Case]:
            for _ in range(_DRAWS):
                case = signature.case(dtype, layout, *map(pick, pools))
                if math.prod(case.extents) > _MOST_POINTS or signature.refusal(case):
                    continue
                if max(operand.elements for operand in signature.operands(case)) <= _MOST_ELEMENTS:
                    yield case

        recipes: list[Sequence[Sequence[int]]] = [[pool] * count for pool in (_ROUND, _ODD, (1,))]
        recipes += [[_LONG if i == j else _TINY for j in range(count)] for i in range(count)]
        recipes += [[_ANY] * count] * 3
        own = [
            signature.case(dtype, layout, *(sizes[name] for name in signature.sizes))
            for sizes in self.own_edge_cases
        ]
        # The first two get the most trials. The user's stand in where restrictions rule ours out.
        drawn = []
        for i, pools in enumerate(recipes):
            least = [pool if pool is _LONG else _LEAST for pool in pools]
            choices = draws(*pools), own[:2][i : i + 1], draws(*[_ANY] * count), draws(*least)
            drawn.append(next(itertools.chain(*choices), None))
        return list(dict.fromkeys([*filter(None, drawn), *own]))
