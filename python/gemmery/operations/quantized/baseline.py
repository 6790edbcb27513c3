"""The same layer with 16-bit weights, which is what quantising is meant to beat."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch
from gemmery.operations.gemm.baselines.host import faster_of
from gemmery.operations.gemm.baselines.layers import arrays_in, numpy_layer, pytorch_layer
from gemmery.operations.pytorch import pytorch_launch, pytorch_name, pytorch_tensor
from gemmery.operations.quantized.checker import dequantise_into, dequantised
from gemmery.operations.quantized.samples import Sample
from gemmery.operations.quantized.signature import QuantizedSignature
from gemmery.quantization.formats import FORMATS
from gemmery.runtime.abi import View

Sets = Sequence[Sequence[View]]


def baselines_for(signature: QuantizedSignature) -> dict[str, Baseline]:
    with_pytorch = functools.partial(_with_pytorch, signature)
    return {
        "cpu": faster_of(functools.partial(_with_numpy, signature), with_pytorch),
        "nvidia": Baseline(pytorch_name, with_pytorch),
    }


def _with_dense_weights(
    signature: QuantizedSignature,
    case: Case,
    sets: Sets,
    array_of: Callable[[View], Any],
    dense_copy: Callable[[Sample], Any],
) -> list[list[Any]]:
    """Each set's operands, with 16-bit weights. Those are larger, so several sets share one."""
    count = signature.variant.b_tensors
    sample = signature.sample(case, (0, False))
    copies = -(-len({views[1] for views in sets}) * FORMATS[signature.format].bits // 16)
    dense = [[dense_copy(sample).T for _ in range(count)] for _ in range(copies)]
    others = arrays_in([(views[0], *views[1 + count : -count]) for views in sets], array_of)
    return [[x, *dense[i % copies], *rest] for i, (x, *rest) in enumerate(others)]


def _with_numpy(signature: QuantizedSignature, device: Device, case: Case, sets: Sets) -> Launch:
    def widened(view: View) -> Any:
        return device.read(view).astype(np.float32)

    arrays = _with_dense_weights(signature, case, sets, widened, lambda x: dequantised(x).copy())
    return numpy_layer(signature.variant, case, arrays)


def _with_pytorch(signature: QuantizedSignature, device: Device, case: Case, sets: Sets) -> Launch:
    def prepare() -> Launch:
        tensor_of = functools.partial(pytorch_tensor, device)
        like = tensor_of(sets[0][0])
        dense = functools.cache(functools.partial(dequantise_into, like.new_empty(case.n, case.k)))
        tensors = _with_dense_weights(signature, case, sets, tensor_of, lambda x: dense(x).clone())
        return pytorch_layer(signature.variant, case, tensors)

    return pytorch_launch(device, prepare)
