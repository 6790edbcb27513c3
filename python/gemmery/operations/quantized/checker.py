"""The reference is a plain layer's, on weights that it dequantises from the checkpoint."""

import functools
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.checker import Checker
from gemmery.contracts.device import Device
from gemmery.contracts.operands import Array, Operand
from gemmery.contracts.tolerance import Tolerance
from gemmery.operations.gemm.checker import GemmChecker
from gemmery.operations.gemm.fusion import Fusion, fusions_of
from gemmery.operations.gemm.signature import GemmSignature
from gemmery.operations.pytorch import pytorch_name, pytorch_reaches, pytorch_stream, pytorch_tensor
from gemmery.operations.quantized.samples import KEPT_SAMPLES, Sample, group_of
from gemmery.operations.quantized.signature import QuantizedSignature
from gemmery.runtime.abi import View

_EDGE_SHAPES = (
    (32, 256, 256), (67, 77, 203), (1, 8, 8), (37, 264, 136), (130, 136, 384), (8, 64, 1160),
    (257, 1, 65), (2, 520, 7), (17, 65, 1), (16, 128, 520), (5, 193, 2100), (0, 8, 8),
)  # fmt: skip
_SLAB_ELEMENTS, _SLAB_ELEMENTS_ON_A_GPU = 1 << 19, 1 << 25
_LARGEST_SUM = 6  # Sums are near 1, with a standard deviation below 1.5.


@functools.lru_cache(maxsize=KEPT_SAMPLES // 2)
def dequantised(sample: Sample) -> Array:
    """The (N, K) weights in fp32, which holds a code times a 16-bit scale exactly."""
    weights: Array = np.empty((sample.n, sample.k), np.float32)
    step = max(_SLAB_ELEMENTS // sample.k, 1)
    sample.tensors  # noqa: B018 (it is drawn once, before the threads need it)

    def fill(first: int) -> None:
        weights[first : first + step] = sample.weights(slice(first, first + step))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, sample.n, step)))
    return weights


def dequantise_into(tensor: Any, sample: Sample) -> Any:
    """Fills a PyTorch tensor of (N, K), on its own device, and returns it."""
    import torch

    step = max((_SLAB_ELEMENTS if tensor.is_cpu else _SLAB_ELEMENTS_ON_A_GPU) // sample.k, 1)
    for rows in (slice(first, first + step) for first in range(0, sample.n, step)):
        tensor[rows] = sample.weights(rows, torch, tensor.device)
    return tensor


class QuantizedChecker(Checker):
    def __init__(self, signature: QuantizedSignature) -> None:
        self._signature, self._variant = signature, signature.variant
        self._plain = GemmChecker(GemmSignature(self._variant, is_plain=False))

    def write_reference(
        self, device: Device, case: Case, inputs: Sequence[View], expected: Sequence[View]
    ) -> None:
        with ExitStack() as held:
            dense = self._dense_inputs(device, case, inputs, held)
            self._plain.write_reference(device, case, dense, expected)

    def audit(
        self, device: Device, case: Case, inputs: Sequence[View], scratch: Sequence[View]
    ) -> None:
        if device.kind != "cpu":  # On the cpu the reference is NumPy's, and needs no audit.
            with ExitStack() as held:
                dense = self._dense_inputs(device, case, inputs, held)
                self._plain.audit(device, case, dense, scratch)

    def _dense_inputs(
        self, device: Device, case: Case, inputs: Sequence[View], held: ExitStack
    ) -> list[View]:
        """The plain layer's inputs: fp32 copies of x and the weights, which `held` frees."""

        def matrix(rows: int) -> View:
            address = device.allocate(max(4 * rows * case.k, 1))
            held.callback(device.free, address)
            return View(address, "fp32", (rows, case.k), (case.k, 1))

        count, x, weights = self._variant.b_tensors, matrix(case.m), []
        device.write(x, device.read(inputs[0]))
        for origin in inputs[-count:]:
            sample, view = self._signature.sample(case, device.read(origin)), matrix(case.n)
            is_large = case.n * case.k > _SLAB_ELEMENTS
            if is_large and device.kind != "cpu" and pytorch_name() and pytorch_reaches(device):
                with pytorch_stream(device):
                    dequantise_into(pytorch_tensor(device, view), sample)
            else:
                device.upload(view.address, dequantised(sample))
            weights.append(view._replace(shape=(case.k, case.n), strides=(1, case.k)))
        return [x, *weights, *inputs[1 + count : -count]]

    def is_exact(self, case: Case, init: str) -> bool:
        """Whether the result is exact. Scalars do not matter: each is a power of two or zero."""
        is_linear = self._variant.layer == "linear"
        keeps_integers = Fusion.of(case.fusion).activation in ("none", "relu")
        return init == "integers" and is_linear and keeps_integers

    def tolerance(self, case: Case, output: Operand) -> Tolerance:
        """A plain GEMM's bound, for sums that are near 1 where its own are near sqrt(K).

        A kernel may also round each scaled weight to the element type, by a share u. Over a sum
        those errors have a standard deviation of about 0.4 u.
        """
        error = 2**-23 * (case.k / 4 + 64) * 1.5
        if self._signature.format.startswith(("int4", "fp8_g")):
            error += 3 * Tolerance.one_rounding(case.dtype).relative
        size = max(abs(self._signature.scalars_of(case)["alpha"]), 1)
        error *= size
        if activation := self._variant.activation_named(Fusion.of(case.fusion).activation):
            error *= activation.gain(1, _LARGEST_SUM * size)
        if self._variant.layer == "gated":
            error *= math.sqrt(2) * _LARGEST_SUM * size  # Each sum's error meets the other sum.
        return Tolerance.one_rounding(output.dtype, 2**-21, error)

    def edge_cases(self, dtype: str, layout: str) -> list[Case]:
        group, fusions = group_of(self._signature.format), fusions_of(self._variant.layer)
        cases = [
            self._signature.case(dtype, layout, m, n, -(-k // group) * group)
            for m, n, k in _EDGE_SHAPES
        ]
        paired = zip([*cases, *cases[1:9]], itertools.cycle(fusions))
        fused = [replace(case, fusion=fusion.words) for case, fusion in paired]
        return fused + self._plain.projection_cases(dtype, layout)
