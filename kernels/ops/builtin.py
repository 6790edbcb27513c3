"""The shipped elementwise ops. builtin.hpp has their functors."""

import math

import numpy as np

from gemmery.authoring import Op
from gemmery.operations.ops import Array


def add(x: Array, *ds: Array) -> Array:
    return sum(ds, x)


def multiply(x: Array, *ds: Array) -> Array:
    return math.prod(ds, start=x)


def relu(*terms: Array) -> Array:
    return np.maximum(add(*terms), 0)


def silu(*terms: Array) -> Array:
    x = add(*terms)
    return np.asarray(x * (1 + np.tanh(x / 2)) / 2)


def gelu(*terms: Array) -> Array:
    x = add(*terms)
    erf = np.sign(x)
    near = np.abs(x) < 9  # beyond it, erf is 1 to the last bit
    erf[near] = np.frompyfunc(math.erf, 1, 1)(x[near] / math.sqrt(2))
    return np.asarray(x * (1 + erf) / 2)


OPS = (
    Op("PassThrough", lambda x, *ignored: x),
    Op("MultiDAdd", add),
    Op("MultiDMultiply", multiply),
    Op("AddScale", add),  # a sweep runs with a scale of 1
    Op("AddMultiply", lambda x, d0, d1: (x + d0) * d1),
    Op("Square", lambda x: x * x),
    Op("Relu", lambda x: relu(x)),
    Op("Silu", lambda x: silu(x)),
    Op("Gelu", lambda x: gelu(x)),
    Op("Bias", lambda x, bias: add(x, bias), row_ds=(0,)),
    Op("BiasRelu", lambda x, bias: relu(x, bias), row_ds=(0,)),
    Op("BiasSilu", lambda x, bias: silu(x, bias), row_ds=(0,)),
    Op("BiasGelu", lambda x, bias: gelu(x, bias), row_ds=(0,)),
)
