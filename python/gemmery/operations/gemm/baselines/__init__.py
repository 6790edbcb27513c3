"""Each vendor's GEMM."""

from collections.abc import Callable, Sequence

import numpy as np

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch
from gemmery.operations.gemm.baselines import cublas, hipblas
from gemmery.runtime.abi import View

_DTYPES = ("fp16", "bf16")


def _numpy_name() -> str:
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return f"NumPy {np.__version__} fp32 ({blas['name']} {blas.get('version', '')})"


def _numpy_gemm(device: Device, case: Case, sets: Sequence[Sequence[View]]) -> Launch:
    """NumPy's GEMM. It has no 16-bit one, so it gets fp32 copies, made before the timing."""
    inputs = {view: device.read(view).astype(np.float32) for each in sets for view in each[:2]}
    outputs = {each[-1]: np.ones((case.m, case.n), np.float32) for each in sets}
    copies = [(inputs[each[0]], inputs[each[1]], outputs[each[-1]]) for each in sets]
    return lambda index: np.matmul(*copies[index])


def _on_gpu(
    name: Callable[[], str], gemm: Callable[[Device, Case, Sequence[Sequence[int]]], Launch]
) -> Baseline:
    def launcher(device: Device, case: Case, sets: Sequence[Sequence[View]]) -> Launch:
        return gemm(device, case, [(s[0].address, s[1].address, s[-1].address) for s in sets])

    return Baseline(name, launcher, _DTYPES)


BASELINES = {
    "cpu": Baseline(_numpy_name, _numpy_gemm, _DTYPES),
    "nvidia": _on_gpu(cublas.name, cublas.gemm),
    "amd": _on_gpu(hipblas.name, hipblas.gemm),
}
