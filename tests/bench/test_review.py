"""The trials' inputs and tolerances, on kernels that NumPy plays in fp32.

The right ones are textbook code whose roundings or limits a stricter check would hold against them.
"""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from gemmery.authoring import Tensor, Tolerance, declare_operation
from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.bench.verification.datasets import Dataset, place, require_failing_zeros
from gemmery.bench.verification.mismatches import NearMiss, WrongResult
from gemmery.bench.verification.trials import RANDOM, Scope, Trial
from gemmery.bench.verification.truncation import Roundings
from gemmery.contracts.checker import OperationError
from gemmery.operations.declared.default_tolerance import MeasuredReference

F = np.float32
DEVICE = CpuDevice(describe_cpu())


def declared(reference, shape=("rows", "cols"), inputs="x", types=("fp32", "fp32"), **given):
    """As a kernel block declares it."""
    tensors = [Tensor(name, ("rows", "cols"), dtype=types[0]) for name in inputs]
    tensors.append(Tensor("out", shape, "out", types[1]))
    measured = MeasuredReference(reference, tensors, {})
    defaults = {"tolerance": measured.tolerances, "extremes": ("large", "tiny")}
    return declare_operation(
        name="op", dtypes=types[:1], sizes=("rows", "cols"), tensors=tensors, reference=measured,
        **defaults | given,
    )  # fmt: skip


def failure(operation, kernel, sizes=(16, 256)):
    case = operation.signature.case(operation.dtypes[0], "r", *sizes)
    output = operation.signature.operands(case)[-1]
    memory, [view] = place(DEVICE, [output])
    trials = [Trial(case, RANDOM, ()), *Scope.of(case).trials(operation)]
    try:
        for recipe in dict.fromkeys(trial.recipe for trial in trials):
            with Dataset(DEVICE, operation, case, recipe) as dataset, np.errstate(all="ignore"):
                DEVICE.write(view, kernel(*map(DEVICE.read, dataset.inputs)))
                dataset.check([[view.address]], (64, 64))
    except WrongResult as error:
        return type(error)(f"{recipe.description}: {error}")
    finally:
        memory.free()


def total(x):
    """In sequence."""
    return np.cumsum(x, axis=1, dtype=x.dtype)[:, -1:]


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / total(powers)


def naive_softmax(x):
    return np.exp(x) / total(np.exp(x))


def layer_norm(x):
    centred = x - total(x) / x.shape[1]
    return centred / np.sqrt(total(centred**2) / x.shape[1] + 1e-5)


def one_pass_layer_norm(x):
    mean, square = total(x) / x.shape[1], total(x * x) / x.shape[1]
    return (x - mean) / np.sqrt(np.maximum(square - mean * mean, 0) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def quantised(x):
    return np.rint(x * (127 / np.maximum(abs(x).max(1, keepdims=True), 1e-8)))


def flushed(x, below):
    return np.where(abs(x) < below, 0, x)


def in_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(F)


ROW = {"shape": ("rows", 1)}
# Each has a reference, a kernel if that is not the reference in fp32, and more of its declaration.
RIGHT = {
    "softmax": (softmax, None, {}),
    "softmax whose reference overflows": (naive_softmax, softmax, {}),
    "layer norm": (layer_norm, None, {}),
    "variance": (lambda x: total((x - total(x) / x.shape[1]) ** 2), None, ROW),
    "length": (lambda x: np.sqrt(total(x * x)), None, ROW),
    "direction": (lambda x: x / np.sqrt(total(x * x)), None, {}),
    "cosine": (
        lambda x, y: total(x * y) / np.sqrt(total(x * x)) / np.sqrt(total(y * y)),
        lambda x, y: total(x * y) / np.sqrt(total(x * x) * total(y * y)),
        ROW | {"inputs": "xy"},
    ),
    "running sum": (lambda x: np.cumsum(x, axis=1), None, {}),
    "gelu": (gelu, None, {}),
    "elu": (
        lambda x: np.where(x > 0, x, np.expm1(x)),
        lambda x: np.where(x > 0, x, np.exp(x) - 1),
        {},
    ),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda x: 0.5 + 0.5 * np.tanh(x / 2), {}),
    "sine": (lambda x: np.sin(0.1 * x), None, {}),
    "exp": (lambda x: np.exp(x), lambda x: np.exp2(x * F(np.log2(np.e))), {}),
    "saturating square": (
        lambda x: x * x,
        lambda x: np.minimum(x.astype(F) ** 2, 65504),
        {"types": ("fp16", "fp16")},
    ),
    "norm of a sum in bf16": (
        lambda x, y: layer_norm(x + y),
        lambda x, y: layer_norm(in_bf16(x.astype(F) + y.astype(F))),
        {"inputs": "xy", "types": ("bf16", "bf16")},
    ),
    "reference that wraps": (
        lambda x, y: x * y,
        lambda x, y: x.astype(np.int32) * y,
        {"inputs": "xy", "types": ("int8", "int32")},
    ),
    "sum that saturates": (
        lambda x: x.sum(1, keepdims=True),
        lambda x: x.sum(1, keepdims=True).clip(-(2**31), 2**31 - 1),
        ROW | {"types": ("int32", "int32")},
    ),
}
# Each has words of its message too.
WRONG = {
    "no maximum": (softmax, naive_softmax, {}, "very large values in x .a `fill`"),
    "one pass": (layer_norm, one_pass_layer_norm, {}, "values near"),
    "epsilon outside the root": (
        lambda x: x / np.sqrt(total(x * x) / 256 + 1e-6),
        lambda x: x / (np.sqrt(total(x * x) / 256) + 1e-6),
        {},
        "small values",
    ),
    "maximum from -1e9": (
        lambda x: x.max(1, keepdims=True),
        lambda x: x.max(1, keepdims=True, initial=-1e9),
        ROW,
        "huge negative",
    ),
    "softplus": (lambda x: np.logaddexp(0, x), lambda x: np.log1p(np.exp(x)), {}, "inf, not"),
    "flushes": (lambda x: 2 * x, lambda x: flushed(2 * x, 1e-12), {}, "tiny values"),
    "flushes far less": (lambda x: 2 * x, lambda x: flushed(2 * x, 1e-30), {}, "near the least"),
    "divides by zero": (
        lambda x: x / np.maximum(abs(x).max(1, keepdims=True), 1e-30),
        lambda x: x / abs(x).max(1, keepdims=True),
        {},
        "only zeros|near the least",
    ),
    "unsigned": (
        lambda x: x.astype(int),
        lambda x: x.view(np.uint8),
        {"types": ("int8", "int32")},
        "x may hold any value of its type; a `fill`",
    ),
    "sums integers as floats": (
        lambda x: np.cumsum(x, axis=1),
        lambda x: np.cumsum(x, axis=1, dtype=F),
        {"types": ("int32", "int32")},
        "differ in the exact check",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    reference, kernel, more = RIGHT[name]
    assert failure(declared(reference, **more), kernel or reference) is None


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails(name):
    reference, kernel, more, words = WRONG[name]
    assert re.search(words, str(failure(declared(reference, **more), kernel)))


@pytest.mark.parametrize("tolerance", ["default", None])
def test_the_textbook_softmax_needs_no_tolerance(tolerance):
    operation = declared(softmax, **{} if tolerance else {"tolerance": None})
    assert failure(operation, softmax, (1, 128256)) is None
    assert failure(operation, lambda x: softmax(x) * F(1.01), (1, 128256))


def test_only_a_near_tie_may_round_the_other_way():
    operation = declared(quantised, types=("fp32", "int8"))
    assert failure(operation, quantised, (256, 512)) is None
    assert failure(operation, lambda x: np.rint(x * (126.9 / abs(x).max(1, keepdims=True))))


@pytest.mark.parametrize(
    ("reference", "kernel", "more"),
    [
        (softmax, lambda x: softmax(in_bf16(x)), {}),
        (lambda x: total(x), lambda x: total(in_bf16(x)), ROW),
        (quantised, lambda x: quantised(in_bf16(x)), {"types": ("fp32", "int8")}),
    ],
)
def test_the_tolerance_that_a_near_miss_names_passes(reference, kernel, more):
    miss = failure(declared(reference, **more), kernel)
    assert isinstance(miss, NearMiss)
    named = re.search(r"`tolerance: {relative: (\S+), absolute: (\S+)}` would pass", str(miss))
    tolerance = Tolerance(*map(float, named.groups()))
    assert failure(declared(reference, **more, tolerance=tolerance), kernel) is None


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_truncation_is_told_from_coarse_rounding(dtype):
    exact = np.random.default_rng(0).standard_normal(64, F)
    Roundings().add((exact.astype(dtype) / dtype(3)) * dtype(3), exact)
    kept = np.uint32(0xFFFFFFFF << 23 - ml_dtypes.finfo(dtype).nmant & 0xFFFFFFFF)
    with pytest.raises(NearMiss, match="it truncates"):
        Roundings().add((exact.view(np.uint32) & kept).view(F).astype(dtype), exact)


def test_a_lost_term_is_no_near_miss():
    miss = failure(declared(total, **ROW), lambda x: total(x[:, 1:]))
    assert type(miss) is WrongResult


@pytest.mark.parametrize(
    ("tolerance", "can_fail"),
    [(Tolerance(1e-2, 1e-2), False), (Tolerance(1, 0), False), (Tolerance(1e-2, 1e-6), True)],
)
def test_a_tolerance_must_fail_zeros(tolerance, can_fail):
    operation = declared(softmax, tolerance=tolerance)
    case = operation.signature.case("fp32", "r", 2, 32000)
    with Dataset(DEVICE, operation, case, replace(RANDOM, seed=1)) as dataset:
        if can_fail:
            require_failing_zeros(operation, case, [dataset])
            return
        with pytest.raises(OperationError, match=r"tolerance of out cannot fail.*zeros would pass"):
            require_failing_zeros(operation, case, [dataset])
