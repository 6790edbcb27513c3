"""Each call's rules for autocast and for PyTorch's FLOP counter."""

from collections.abc import Sequence
from typing import Any

import torch

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
# Autocast treats these as it does PyTorch's own products.
_PRODUCTS = (
    "gemm",
    "batched_gemm",
    "conv2d",
    "linear",
    "gated_linear",
    "projections",
    "quantized_linear",
    "quantized_gated_linear",
)
# These may have an fp32 D beside 16-bit matrices, so they are cast only if a matrix is fp32.
_FUSED_PRODUCTS = ("fused_gemm", "grouped_gemm")
_RESIDUAL = 3  # its position in a call of linear


def _dtype_of(tensor: Any) -> Any:
    return tensor.dtype if isinstance(tensor, torch.Tensor) else None


def autocast_dtype(tensor: Any) -> Any:
    """The dtype that autocast would multiply this tensor in, or None if it does not apply."""
    device = tensor.device.type
    if (
        device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
        and tensor.dtype in _CASTABLE
    ):
        return torch.get_autocast_dtype(device)
    return None


def _cast(tensor: Any, dtype: Any) -> Any:
    if _dtype_of(tensor) not in _CASTABLE or tensor.dtype == dtype:
        return tensor
    if tensor.is_cuda and tensor.requires_grad and not torch.compiler.is_compiling():
        # Autocast caches its casts of weights until its region ends. Only PyTorch's operators use
        # that cache, and this einsum is one that computes nothing.
        tensor = torch.einsum("...->...", tensor)
    return tensor.to(dtype)


def autocast(
    name: str, tensors: Sequence[Any], written: Sequence[int]
) -> tuple[Sequence[Any], Any]:
    """Returns the cast tensors, and a residual that must be added afterwards, or None."""
    dtype = autocast_dtype(tensors[0])
    applies = name in _PRODUCTS or (
        name in _FUSED_PRODUCTS and torch.float32 in (tensors[0].dtype, _dtype_of(tensors[1]))
    )
    # As in PyTorch, a call that is given its output is left alone.
    if dtype is None or not applies or tensors[written[0]] is not None:
        return tensors, None
    tensors, addend = list(tensors), None
    if name in ("linear", "quantized_linear", "conv2d") and _dtype_of(tensors[_RESIDUAL]) not in (
        None,
        dtype,
    ):
        # Autocast does not round a sum, so a model's fp32 residual stream keeps its precision.
        tensors[_RESIDUAL], addend = None, tensors[_RESIDUAL]
    return [_cast(tensor, dtype) for tensor in tensors], addend


def count_flops(
    name: str, tensors: Sequence[Any], written: Sequence[int], outputs: Sequence[Any]
) -> Any:
    """The call's FLOPs. As in PyTorch, only matrix products count."""
    if name == "conv2d":
        return 2 * outputs[0].numel() * tensors[1].shape[1:].numel()
    if name == "experts":  # A packed weight has a line for each 64 rows.
        is_packed, rows = tensors[1].dtype == torch.uint8, tensors[1].shape[1]
        return 3 * tensors[3].numel() * outputs[0].shape[-1] * rows * (64 if is_packed else 1)
    if not name.endswith(("gemm", "linear", "projections")):
        return 0
    # In a grouped call, each group's A follows the previous group's output.
    firsts = [0, *(position + 1 for position in written[:-1])] if name == "grouped_gemm" else [0]
    firsts *= len(outputs) if name == "projections" else 1
    flops = sum(
        2 * output.numel() * tensors[first].shape[-1]
        for first, output in zip(firsts, outputs, strict=False)
    )
    return 2 * flops if name.endswith("gated_linear") else flops
