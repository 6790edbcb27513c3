"""Generates the values of a problem's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.checker import HardInputs, OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.distributions import ORDINARY, Distribution
from gemmery.contracts.operands import Operand
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES, bytes_of, limits_of, numpy_type

# Both are far outside fp16's range, and their fourth powers are still inside fp32's.
_LARGE, _SMALL = 2.0**20, 2.0**-30


@dataclass(frozen=True)
class Recipe:
    """How to generate a problem's inputs. Indices count only the operands that are read."""

    description: str = ""
    init: str = "integers"
    seed: int = 0
    scaled: tuple[int, str] | None = None  # an input, and "large" or "small"
    planted: tuple[tuple[int, float], ...] = ()  # (input, value), each put at a random element
    hardened: HardInputs | None = None
    distribution: Distribution | None = None
    distributed: tuple[int, ...] = ()  # the inputs that have that distribution
    constant: tuple[int, ...] = ()  # the inputs whose first value is repeated throughout


def _scale(dtype: str, extreme: str) -> float:
    """Pick a power of two that keeps the integers from -2 to 2 normal numbers of that type."""
    limits = limits_of(numpy_type(dtype))
    if extreme == "small":
        return max(_SMALL, float(limits.smallest_normal))
    return min(_LARGE, 2.0 ** (math.floor(math.log2(float(limits.max))) - 1))


def write_inputs(
    device: Device, case: Case, operands: Sequence[Operand], views: Sequence[View], recipe: Recipe
) -> None:
    """Fill the dense views of the operands that are read, as the recipe says."""
    exact = recipe.init == "integers"
    for index, (operand, view) in enumerate(zip(operands, views, strict=True)):
        seed = recipe.seed << 20 | (index if operand.twin is None else operand.twin)
        own = recipe.distribution if index in recipe.distributed else None
        if operand.fill is not None:
            _write(
                device, operand, view, operand.fill(np.random.default_rng(seed), view.shape, exact)
            )
        elif own or not DTYPES[operand.dtype].is_float:
            random = np.random.default_rng(seed)
            device.write(view, (own or ORDINARY).draw(random, view.shape, operand.dtype, exact))
        elif recipe.init == "identity" and index == 0 and len(view.shape) > 1:
            eye = np.eye(*view.shape[-2:], dtype=np.float32)
            device.write(view, np.broadcast_to(eye, view.shape))
        elif operand.elements:
            scaled = recipe.scaled if recipe.scaled and recipe.scaled[0] == index else None
            scale = _scale(operand.dtype, scaled[1]) if scaled else 1
            device.randomize(view.address, operand.elements, operand.dtype, exact, seed, scale)

    for view in (views[index] for index in recipe.constant):
        device.write(view, np.broadcast_to(device.read(view).flat[0], view.shape))

    random = np.random.default_rng(recipe.seed)
    for index, value in recipe.planted:
        dtype, place = views[index].dtype, int(random.integers(operands[index].elements))
        address = views[index].address + bytes_of(dtype, place)
        device.upload(address, np.array([value]).astype(numpy_type(dtype)))

    if recipe.hardened:
        _harden(device, case, operands, views, recipe.hardened)


def _harden(
    device: Device, case: Case, operands: Sequence[Operand], views: Sequence[View], hard: HardInputs
) -> None:
    def widened(view: View) -> np.ndarray:
        array = device.read(view)
        return array.astype(np.float64) if hard.widens and DTYPES[view.dtype].is_float else array

    pairs = list(zip(operands, views, strict=True))
    given = [widened(view) if hard.reads(operand.name) else None for operand, view in pairs]
    for (operand, view), values in zip(pairs, hard.make(case, given), strict=True):
        if values is not None:
            _write(device, operand, view, values)


def _write(device: Device, operand: Operand, view: View, values: np.ndarray) -> None:
    if np.shape(values) != view.shape:
        raise OperationError(f"it fills {operand.name} as {np.shape(values)}, not {view.shape}")
    device.write(view, values)
