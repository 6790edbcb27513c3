"""Checks the operation that computes another's gradients against that other's reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmery.calls.declarations import Backward
from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.operands import Array, Operand
from gemmery.operations.declared.checker import DeclaredChecker, widened
from gemmery.operations.declared.default_tolerance import MeasuredReference
from gemmery.operations.declared.functions import PyTorch, bound
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

# The steps of the finite differences. A kink needs a short one, and rounding to fp32 a long one.
_STEPS, _DIRECTIONS = (1e-6, 1e-8, 1e-4, 1e-3, 1e-2), 5
# As shares of the gradient's norm. A derived reference is right, unless it lost a whole path.
_MOST_ERROR, _MOST_ERROR_IF_DERIVED = 2e-3, 2e-2
_JITTER = 0.06, 0.3  # the range of an input's move off a tie, as a share of its spread


def _drawn(operand: Operand, seed: int) -> Array:
    """Ordinary values for an input, in the type that a reference receives."""
    random = np.random.default_rng(seed)
    if operand.fill:
        values = operand.fill(random, operand.shape, False)
    else:
        values = random.standard_normal(operand.shape)
    return values.astype(np.float64 if DTYPES[operand.dtype].is_float else operand.dtype)


@dataclass
class Forward:
    """The forward operation, as seen from the arguments of its backward."""

    checker: DeclaredChecker
    dtypes: Sequence[str]
    link: Backward

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.checker.signature.tensors if each.role != "in"]

    def call(self, given: Mapping[str, Any]) -> tuple[Case, dict[str, Any]]:
        """The forward's case and inputs. What the backward is not given is made up.

        A made-up input depends only on its shape. A made-up scalar leaves its default on odd
        sizes, since the gradients must be right whatever the forward was called with.
        """
        signature, saved = self.checker.signature, self.link.saved
        known = {name: given[own] for own, name in saved.items() if own in given}
        extents = [given[size] for size in signature.sizes]
        is_odd = any(extent % 2 for extent in extents)
        others = {each.name: each.tried[0] for each in signature.scalars if each.tried and is_odd}
        scalars = others | {x.name: known[x.name] for x in signature.scalars if x.name in known}
        dtype = given["dtype"] if given["dtype"] in self.dtypes else self.dtypes[0]
        case = replace(signature.case(dtype, "r", *extents), scalars=tuple(scalars.items()))
        read = (each for each in enumerate(signature.operands(case)) if each[1].is_read)
        return case, {x.name: known[x.name] if x.name in known else _drawn(x, i) for i, x in read}

    def results(self, device: Device, case: Case, inputs: Mapping[str, Any]) -> dict[str, Array]:
        case = replace(case, fusion=tuple(f"no_{n}" for n, x in inputs.items() if x is None))
        present = [x.copy() for x in inputs.values() if x is not None]
        return dict(zip(self.outputs, self.checker.evaluate(device, case, present), strict=True))

    def gradients(self, **given: Any) -> tuple[Any, ...]:
        """A reference for the backward, which PyTorch derives from the forward's."""
        import torch

        from gemmery.operations.declared.autodiff import Tracked, as_tensor

        link, (case, inputs) = self.link, self.call(given)
        like = given[next(iter(link.of_outputs))]
        place = like.device if torch.is_tensor(like) else "cpu"
        wanted = link.of_inputs.values()
        leaves = {
            name: torch.as_tensor(x, device=place).detach().requires_grad_(name in wanted)
            for name, x in inputs.items()
            if x is not None
        }
        is_pytorchs = isinstance(self.checker.reference, PyTorch)
        arguments = self.checker.arguments(case, ()) | {
            name: x.clone() if is_pytorchs else Tracked(x.clone()) for name, x in leaves.items()
        }
        function: Any = getattr(self.checker.reference, "function", self.checker.reference)
        if isinstance(function, MeasuredReference):
            arguments, function = function.with_derived(arguments), function.reference
        # NumPy's many small steps would mostly wait for PyTorch's threads.
        threads = torch.get_num_threads()
        torch.set_num_threads(threads if is_pytorchs else 1)
        try:
            returned = bound(function, arguments)()
            results = map(as_tensor, returned if isinstance(returned, tuple) else (returned,))
            by_name = dict(zip(self.outputs, results, strict=False))
            products = (
                (by_name[name] * torch.as_tensor(given[own], device=place)).sum()
                for own, name in link.of_outputs.items()
                if given[own] is not None
            )
            torch.stack(list(products)).sum().backward()
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise OperationError(
                f"PyTorch cannot differentiate the reference of {self.checker.signature.name}: "
                f"{error}. Write that with PyTorch, or give the backward a reference of its own"
            ) from None
        finally:
            torch.set_num_threads(threads)
        found, shapes = [], {x.name: x.shape for x in self.checker.signature.operands(case)}
        for own, name in link.of_inputs.items():
            gradient = leaves[name].grad if name in leaves else None
            if gradient is None:
                gradient = torch.zeros(shapes[name], dtype=torch.float64, device=place)
            if own not in link.saved and given.get(own) is not None:  # the kernel adds to it
                gradient = gradient + torch.as_tensor(given[own], device=place)
            found.append(gradient if torch.is_tensor(like) else gradient.numpy())
        return tuple(found)


@dataclass(kw_only=True)
class BackwardChecker(DeclaredChecker):
    forward: Forward
    is_derived: bool  # whether its reference is `forward.gradients`

    def _read(self, case: Case) -> list[Operand]:
        return [each for each in self.signature.operands(case) if each.is_read]

    def _consistent(self, device: Device, case: Case, arrays: dict[str, Array]) -> dict[str, Array]:
        """The inputs that must be the forward's outputs, as the forward would write them."""
        forward, given = self.forward, self.arguments(case, list(arrays.values()))
        saved = {own: name for own, name in forward.link.saved.items() if name in forward.outputs}
        results = forward.results(device, *forward.call(given)) if saved else {}
        return {own: results[name] for own, name in saved.items() if own in arrays}

    def complete_inputs(self, device: Device, case: Case, inputs: Sequence[View]) -> None:
        """A derived reference holds only where the saved outputs follow from the saved inputs.

        Those inputs are also moved off whole numbers, where a ReLU has several valid gradients.
        """
        if not self.is_derived:
            return
        views = {each.name: view for each, view in zip(self._read(case), inputs, strict=True)}
        for seed, operand in enumerate(self._read(case)):
            is_free = DTYPES[operand.dtype].is_float and not operand.fill and operand.elements
            if is_free and operand.name in self.forward.link.saved:
                view = views[operand.name]
                device.write(view, _jittered(widened(device, view), seed))
        arrays = {name: widened(device, view) for name, view in views.items()}
        for name, values in self._consistent(device, case, arrays).items():
            device.write(views[name], values)

    def audit(
        self, device: Device, case: Case, inputs: Sequence[View], scratch: Sequence[View]
    ) -> None:
        """Compares its reference with finite differences of the forward's, on small problems."""
        for small in self.edge_cases(case.dtype, case.layout)[:2] or [case]:
            for own, error in self._errors(device, small):
                if not error <= (_MOST_ERROR_IF_DERIVED if self.is_derived else _MOST_ERROR):
                    raise OperationError(
                        f"on {small}, its reference's {own} is not the gradient of "
                        f"{self.forward.link.of_inputs[own]} in the reference of "
                        f"{self.forward.checker.signature.name}: they differ by {error:.2g} of its "
                        "size. Check too that the backward takes each scalar that it depends on"
                    )

    def _errors(self, device: Device, case: Case) -> Iterator[tuple[str, float]]:
        forward, link = self.forward, self.forward.link
        arrays = {each.name: _drawn(each, 100 + i) for i, each in enumerate(self._read(case))}
        arrays |= self._consistent(device, case, arrays)
        for own in (own for own in link.of_inputs if own in arrays and own not in link.saved):
            arrays[own] *= 0  # The kernel adds its gradient to this.
        its_case, inputs = forward.call(self.arguments(case, list(arrays.values())))
        gradients = self.evaluate(device, case, [each.copy() for each in arrays.values()])

        def loss(name: str, move: Array) -> float:
            results = forward.results(device, its_case, inputs | {name: inputs[name] + move})
            pairs = link.of_outputs.items()
            return sum(float(np.vdot(results[output], arrays[own])) for own, output in pairs)

        for (own, name), gradient in zip(link.of_inputs.items(), gradients, strict=True):
            moves = np.random.default_rng(0).standard_normal((_DIRECTIONS, *gradient.shape))
            stated, least = np.array([np.vdot(gradient, move) for move in moves]), math.inf
            for step in (step for step in _STEPS if least > _MOST_ERROR):
                slopes = [(loss(name, step * x) - loss(name, -step * x)) / 2 / step for x in moves]
                size = max(float(np.linalg.norm(gradient)), *np.abs(slopes), _MOST_ERROR)
                least = min(least, float(np.median(np.abs(slopes - stated))) / size)
            yield own, least


def _jittered(values: Array, seed: int) -> Array:
    random, finite = np.random.default_rng(seed), values[np.isfinite(values)]
    spread = (finite.std() or np.abs(finite).max() or 1) if finite.size else 1
    # A power of two keeps the other elements as they were when a trial changes only one.
    moves = random.uniform(*_JITTER, values.shape) * 2.0 ** math.floor(math.log2(spread))
    return np.asarray(values + moves * random.choice((-1, 1), values.shape))
