"""The vendor's GEMM as the baseline of a declared matrix product."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from gemmery.contracts.cases import Case
from gemmery.contracts.checker import OperationError
from gemmery.contracts.device import Device
from gemmery.contracts.operation import Baseline, Launch, Operation
from gemmery.errors import InputError
from gemmery.operations.declared.operation import Declared
from gemmery.operations.gemm.baselines import BASELINES
from gemmery.runtime.abi import View

LIBRARIES = ("blas", "cublas", "hipblas")  # each of these selects the device's own BLAS
_DTYPES = ("fp16", "bf16", "fp32")


def with_blas_baseline(operation: Operation) -> Operation:
    assert isinstance(operation, Declared)
    tensors = operation.signature.tensors
    order = sorted(range(len(tensors)), key=lambda index: tensors[index].role != "in")
    dtype = operation.dtypes[0]
    found = [(tensors[i].role == "in", len(tensors[i].shape), tensors[i].dtype) for i in order]
    if found != [(is_input, 2, dtype) for is_input in (True, True, False)] or dtype not in _DTYPES:
        raise InputError(
            "BLAS needs the inputs [m, k] and [k, n] and an output [m, n], all of fp16, bf16 or "
            "fp32; for anything else, name a function as in file.py:baseline"
        )
    baselines = {
        kind: Baseline(baseline.name, functools.partial(_launcher, baseline, order))
        for kind, baseline in BASELINES.items()
        if kind != "amd" or dtype != "fp32"
    }
    return replace(operation, vendors=baselines)


def _launcher(
    baseline: Baseline,
    order: Sequence[int],
    device: Device,
    case: Case,
    sets: Sequence[Sequence[View]],
) -> Launch:
    ordered = [[views[index] for index in order] for views in sets]
    a, b, c = (view.shape for view in ordered[0])
    if (a[0], a[1], b[1]) != (c[0], b[0], c[1]):
        raise OperationError(f"BLAS cannot multiply {a} by {b} into {c}")
    return baseline.launcher(device, Case(case.dtype, "rrr", ("M", "N", "K"), (*c, a[1])), ordered)
