"""A mixture of experts in fp64, and how far a kernel may be from it."""

import math
import sys
from typing import Any

import numpy as np

from gemmery.calls.experts import DENSE
from gemmery.calls.gemm_abi import ACTIVATIONS
from gemmery.contracts.tolerance import Tolerance
from gemmery.quantization.unpacking import unpacked


def reference(
    x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, gate_up_bias: Any, down_bias: Any,
    intermediate: int, activation: int, interleaved: int, alpha: float, limit: float,
    up_offset: float, format: str, transposed: bool,
) -> Any:  # fmt: skip
    """The output, from NumPy's arrays or from PyTorch's on any device."""
    xp = np if isinstance(x, np.ndarray) else sys.modules["torch"]
    hidden, top_k = x.shape[1], ids.shape[1]
    # The slots are grouped on the host, so that a GPU is not waited for at each expert.
    experts = np.array(ids.reshape(-1).tolist(), np.int64)
    slots = xp.asarray(np.argsort(experts, kind="stable"), device=x.device)
    used, firsts, counts = np.unique(np.sort(experts), return_index=True, return_counts=True)
    results = xp.zeros((len(experts), hidden), dtype=x.dtype, device=x.device)

    def product(rows: Any, weight: Any, bias: Any, expert: int, n: int) -> Any:
        matrix = weight[expert]
        if format != DENSE:
            matrix = unpacked(xp, matrix, format, n, rows.shape[1])
        return rows @ (matrix if transposed else matrix.T) + (0 if bias is None else bias[expert])

    for expert, first, count in zip(used.tolist(), firsts, counts, strict=True):
        if expert < 0:
            continue
        own = slots[first : first + count]
        both = product(x[own // top_k], gate_up, gate_up_bias, expert, 2 * intermediate)
        if interleaved:
            gate, up = both[:, ::2], both[:, 1::2]
        else:
            gate, up = both[:, :intermediate], both[:, intermediate:]
        if limit:
            gate, up = gate.clip(max=limit), up.clip(-limit, limit)
        gated = _activated(xp, ACTIVATIONS[activation], alpha * gate) / alpha * (up + up_offset)
        results[own] = product(gated, down, down_bias, expert, hidden)
    results *= xp.where(ids < 0, 0, weights).reshape(-1, 1)
    return results.reshape(len(x), top_k, hidden).sum(1)


def _activated(xp: Any, name: str, x: Any) -> Any:
    if name == "silu":
        return x / (1 + xp.exp(-x))
    if name == "gelu":
        erf = np.vectorize(math.erf, otypes=[float]) if xp is np else xp.erf
        return x * (1 + erf(x / math.sqrt(2))) / 2
    if name == "gelu_tanh":
        return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x.clip(min=0) if name == "relu" else x


def tolerance(format: str, dtype: str, intermediate: int) -> Tolerance:
    """A kernel may round each activation and each expert's output to the element type.

    Each rounding has a share of at most u, and their errors add up to about u times a typical
    output. That is near 1, or 3 with whole numbers as weights, and the bound allows 16 u. A short
    sum may be far from typical. A kernel may also round a code times its scale.
    """
    u = Tolerance.one_rounding(dtype).relative
    absolute = 16 * u * (1 + 16 / intermediate) * (1.5 if "_g" in format else 1)
    return Tolerance.one_rounding(dtype, 2 * u, absolute)
