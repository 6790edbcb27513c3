"""Each vendor's GEMM."""

from collections.abc import Callable, Sequence

from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch
from gemmery.operations.gemm.baselines import cublas, hipblas, host
from gemmery.runtime.abi import View

_DTYPES = ("fp16", "bf16")


def _on_gpu(
    name: Callable[[], str], gemm: Callable[[Device, Case, Sequence[Sequence[int]]], Launch]
) -> Baseline:
    def launcher(device: Device, case: Case, sets: Sequence[Sequence[View]]) -> Launch:
        return gemm(device, case, [(s[0].address, s[1].address, s[-1].address) for s in sets])

    return Baseline(name, launcher, _DTYPES)


BASELINES = {
    "cpu": host.faster_of(host.numpy_gemm, host.pytorch_gemm, _DTYPES),
    "nvidia": _on_gpu(cublas.name, cublas.gemm),
    "amd": _on_gpu(hipblas.name, hipblas.gemm),
}
