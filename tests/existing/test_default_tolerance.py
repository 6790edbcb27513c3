"""Sound fp32 arithmetic passes the default tolerance, and a lost term fails."""

import numpy as np
import pytest

from gemmery.bench.verification.mismatches import within_tolerance
from gemmery.operations.declared.default_tolerance import MeasuredReference
from gemmery.operations.declared.tensors import Tensor
from gemmery.runtime.dtypes import numpy_type


def passes(reference, found, dtype="fp32", **inputs):
    tensors = [Tensor(name, x.shape, dtype=dtype) for name, x in inputs.items()]
    measured = MeasuredReference(
        reference, [*tensors, Tensor("out", found.shape, "out", dtype)], {}
    )
    [expected] = measured(**{name: x.astype(np.float64) for name, x in inputs.items()})
    tolerance = measured.tolerances(dtype)["out"]
    return within_tolerance(found, expected.astype(np.float32), tolerance).all()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def test_a_product_4096_deep():
    a, b, sums = normal(64, 4096), normal(4096, 128), np.zeros((64, 128), np.float32)
    for k in range(4096):
        without_last = sums
        sums = sums + a[:, k : k + 1] * b[k]
    assert passes(lambda a, b: a @ b, sums, a=a, b=b)
    assert not passes(lambda a, b: a @ b, without_last, a=a, b=b)
    rounded = a.astype(np.float16).astype(np.float32) @ b
    assert not passes(lambda a, b: a @ b, rounded, a=a, b=b)


def test_a_long_sum_even_where_its_terms_cancel():
    x = normal(2_000_000)
    assert passes(lambda x: x.sum(), np.cumsum(x)[-1:], x=x)
    x[-1] -= x.sum(dtype=np.float64)
    assert passes(lambda x: x.sum(), np.cumsum(x)[-1:], x=x)
    assert not passes(lambda x: x.sum(), np.cumsum(x[1000:])[-1:], x=x)


def test_one_term_lost_from_a_long_sum_of_whole_numbers():
    x = np.random.default_rng(0).integers(-2, 3, 2_000_000).astype(np.float32)
    x[-1] = 1
    assert passes(lambda x: x.sum(), x.sum(keepdims=True), x=x)
    assert not passes(lambda x: x.sum(), x[:-1].sum(keepdims=True), x=x)


@pytest.mark.parametrize("reference", [lambda x: x.mean(keepdims=True), lambda x: np.exp(x) / 1e9])
def test_small_results_are_held_to_their_own_size(reference):
    x = normal(100_000)
    assert passes(reference, reference(x), x=x)
    assert not passes(reference, reference(x) * np.float32(1.02), x=x)


def test_a_16_bit_kernel_may_round_a_factor_but_not_to_fewer_bits():
    def rounded(values, dtype="bf16"):
        return values.astype(numpy_type(dtype)).astype(np.float32)

    def silu(a):
        return a / (1 + np.exp(-a))

    a, b = rounded(normal(256, 256)), rounded(normal(256, 256, seed=1))
    for factor, is_right in ((rounded(silu(a)), True), (rounded(silu(a), "e4m3"), False)):
        assert passes(lambda a, b: silu(a) * b, rounded(factor * b), "bf16", a=a, b=b) == is_right
