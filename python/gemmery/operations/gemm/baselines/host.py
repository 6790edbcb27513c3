"""The cpu's baseline: the faster of NumPy's BLAS in fp32 and PyTorch in the problem's dtype."""

import functools
import timeit
from collections.abc import Callable, Sequence

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch
from gemmery.operations.pytorch import fastest, pytorch_name, pytorch_tensor
from gemmery.runtime.abi import View
from gemmery.runtime.dtypes import DTYPES

Sets = Sequence[Sequence[View]]
Launcher = Callable[[Device, Case, Sets], Launch]

# Where the processor lacks a dtype's instructions, PyTorch can take minutes over one large product.
# A small product shows that first.
_LARGE_PRODUCT = 1 << 30
_HOPELESS_SLOWDOWN = 8


def faster_of(
    with_numpy: Launcher, with_pytorch: Launcher, dtypes: tuple[str, ...] | None = None
) -> Baseline:
    def launcher(device: Device, case: Case, sets: Sets) -> Launch:
        numpy = with_numpy(device, case, sets)
        is_large = case.m * case.n * case.k > _LARGE_PRODUCT
        if not pytorch_name() or (is_large and _pytorch_is_hopeless(case.dtype, case.layout)):
            return numpy
        return fastest(device, [numpy, with_pytorch(device, case, sets)], len(sets))

    return Baseline(_name, launcher, dtypes)


def _name() -> str:
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    numpy = f"NumPy {np.__version__} fp32 ({blas['name']} {blas.get('version', '')})"
    return f"{numpy} or {pytorch_name()}" if pytorch_name() else numpy


@functools.cache
def _pytorch_is_hopeless(dtype: str, layout: str) -> bool:
    import torch

    square = np.ones((384, 384), np.float32)
    tensor = torch.from_numpy(square).to(getattr(torch, DTYPES[dtype].framework_name))
    a, b = (tensor if order == "r" else tensor.T for order in layout[:2])
    pytorch, numpy = (
        min(timeit.repeat(product, number=1, repeat=4))
        for product in (lambda: a @ b, lambda: square @ square.copy())
    )
    return pytorch > _HOPELESS_SLOWDOWN * numpy


def numpy_gemm(device: Device, case: Case, sets: Sets) -> Launch:
    """NumPy's GEMM. It has no 16-bit one, so it gets fp32 copies, made before the timing."""
    inputs = {view: device.read(view).astype(np.float32) for each in sets for view in each[:2]}
    outputs = {each[-1]: np.ones((case.m, case.n), np.float32) for each in sets}
    copies = [(inputs[each[0]], inputs[each[1]], outputs[each[-1]]) for each in sets]
    return lambda index: np.matmul(*copies[index])


def pytorch_gemm(device: Device, case: Case, sets: Sets) -> Launch:
    import torch

    tensors = [[pytorch_tensor(device, view) for view in (*each[:2], each[-1])] for each in sets]
    return lambda index: torch.mm(*tensors[index][:2], out=tensors[index][2])
