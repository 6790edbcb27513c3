"""A layer as a model runs it without Gemmery: the vendor's GEMM, and kernels for the rest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch
from gemmery.operations.gemm.baselines.host import faster_of
from gemmery.operations.gemm.fusion import Fusion
from gemmery.operations.gemm.variant import Variant
from gemmery.operations.pytorch import pytorch_launch, pytorch_name, pytorch_tensor
from gemmery.runtime.abi import View

_FP8_KINDS = (("tensor", ""), ("tensor", "fp16"), ("tensor", "bf16"), ("rowcol", "bf16"))


def layer_baselines(variant: Variant) -> dict[str, Baseline]:
    plain = ("fp16", "bf16")
    # PyTorch's fp8 product takes e4m3, and has a bias with these scales.
    has_fp8 = (variant.scales, variant.output) in _FP8_KINDS
    dtypes = (*plain, "fp8") if has_fp8 else plain
    on_gpu = Baseline(pytorch_name, functools.partial(_with_pytorch, variant), dtypes)
    on_cpu = faster_of(functools.partial(_with_numpy, variant), on_gpu.launcher, plain)
    return {"cpu": on_cpu, "nvidia": on_gpu, "amd": on_gpu}


def arrays_in(sets: Sequence[Sequence[View]], array_of: Callable[[View], Any]) -> list[list[Any]]:
    arrays = {view: array_of(view) for view in {view for views in sets for view in views}}
    return [[arrays[view] for view in views] for views in sets]


def _with_numpy(
    variant: Variant, device: Device, case: Case, sets: Sequence[Sequence[View]]
) -> Launch:
    """The layer in NumPy, on fp32 copies that are made before the timing starts."""
    copies = arrays_in(sets, lambda view: device.read(view).astype(np.float32))
    return numpy_layer(variant, case, copies)


def _with_pytorch(
    variant: Variant, device: Device, case: Case, sets: Sequence[Sequence[View]]
) -> Launch:
    tensor_of = functools.partial(pytorch_tensor, device)
    return pytorch_launch(device, lambda: pytorch_layer(variant, case, arrays_in(sets, tensor_of)))


def _one_by_one(
    layer: Callable[..., Launch], variant: Variant, case: Case, sets: Sequence[Sequence[Any]]
) -> Launch:
    """A layer for each of the case's projections, each with a dense output of its own."""
    fusion, launches = Fusion.of(case.fusion), []
    alone = replace(case, fusion=replace(fusion, parts=()).words)
    for first, count in fusion.columns:
        parts = [[x, *(each[:, first : first + count] for each in rest)] for x, *rest in sets]
        launches.append(layer(variant, alone, [[*inputs, out * 0] for *inputs, out in parts]))
    return lambda index: [launch(index) for launch in launches]


def numpy_layer(variant: Variant, case: Case, copies: Sequence[Sequence[Any]]) -> Launch:
    fusion = Fusion.of(case.fusion)
    if fusion.parts:
        return _one_by_one(numpy_layer, variant, case, copies)
    activation = variant.activation_named(fusion.activation)

    def launch(index: int) -> object:
        x, weight, *others, out = copies[index]
        y = np.matmul(x, weight, out=out)
        if fusion.bias:
            y += others[0]
        if activation:
            y = activation.reference(y)
        if fusion.residual:
            y += others[-1]
        if variant.layer == "gated":
            y *= x @ others[0]
        return y

    return launch


def pytorch_layer(variant: Variant, case: Case, tensors: Sequence[Sequence[Any]]) -> Launch:
    """The layer in PyTorch. It works in place, so that a graph's capture allocates nothing."""
    import torch

    fusion = Fusion.of(case.fusion)
    if fusion.parts:
        return _one_by_one(pytorch_layer, variant, case, tensors)
    activate = {
        "none": lambda y: y,
        "relu": torch.relu_,
        "silu": torch.ops.aten.silu_,
        "gelu": torch.ops.aten.gelu_,
        "gelu_tanh": functools.partial(torch.ops.aten.gelu_, approximate="tanh"),
    }[fusion.activation]
    # cuBLASLt and hipBLASLt have epilogues for a bias, alone or with one of these.
    is_fused = fusion.bias and fusion.activation in ("relu", "gelu_tanh") and tensors[0][0].is_cuda

    ups = torch.empty_like(tensors[0][-1]) if variant.layer == "gated" else None

    def launch(index: int) -> None:
        x, weight, *others, y = tensors[index]
        if variant.scales:
            *others, scale_x, scale_weight = others
            torch._scaled_mm(
                x, weight, scale_x, scale_weight, others[0][0] if fusion.bias else None,
                out_dtype=y.dtype, use_fast_accum=variant.fast_accumulation, out=y,
            )  # fmt: skip
            activate(y)
        elif is_fused:
            is_gelu = fusion.activation == "gelu_tanh"
            torch._addmm_activation(others[0][0], x, weight, use_gelu=is_gelu, out=y)
        elif fusion.bias:
            activate(torch.addmm(others[0][0], x, weight, out=y))
        else:
            activate(torch.mm(x, weight, out=y))
        if fusion.residual:
            y.add_(others[-1])
        if ups is not None:
            y.mul_(torch.mm(x, others[0], out=ups))

    return launch
