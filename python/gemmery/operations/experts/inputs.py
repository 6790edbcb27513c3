"""The inputs of a mixture of experts: routes, packed weights, and values of a fitting size.

The weights have unit variance. The tokens and the routing weights are small instead, so that both
the activations and the outputs are near 1.
"""

import functools
import math

import numpy as np

from gemmery.contracts.cases import Shape
from gemmery.contracts.operands import Array
from gemmery.quantization.formats import FACTOR_BYTES, RECORD_DEPTH, TILE_ROWS
from gemmery.quantization.packing import pack
from gemmery.quantization.rounding import round_to_nearest
from gemmery.runtime.dtypes import numpy_type

Inputs = dict[str, Array]
Random = np.random.Generator
_DISTINCT_TILES = 7
_DISTINCT_VALUES = 2**19 - 1  # Drawing more is slow. With a prime period, the tokens still differ.


def small_tokens(random: Random, shape: Shape, dtype: str) -> Array:
    values = random.standard_normal(min(math.prod(shape), _DISTINCT_VALUES), np.float32)
    return np.resize((values / math.sqrt(max(shape[1], 1))).astype(numpy_type(dtype)), shape)


def routing_weights(random: Random, shape: Shape, intermediate: int, top_k: int) -> Array:
    return random.uniform(0.25, 1.25, shape) / math.sqrt(intermediate * top_k)


def gate_up_biases(random: Random, shape: Shape) -> Array:
    return random.uniform(-1, 1, shape)


def down_biases(random: Random, shape: Shape, intermediate: int) -> Array:
    return random.uniform(-1, 1, shape) * math.sqrt(intermediate)


def routes(random: Random, shape: Shape, experts: int, skew: int) -> Array:
    """Each token's distinct experts. The n-th most popular has odds of n ** (-skew / 100).

    `random` only shuffles the tokens and the experts, so that every route moves the same bytes.
    """
    tokens, top_k = shape
    popularity = -skew / 100 * np.log(1 + np.arange(experts))
    scores = popularity + np.random.default_rng(0).gumbel(size=(tokens, experts))
    ranked = np.argsort(-scores, axis=1)[:, np.arange(top_k) % experts]
    return np.take(random.permutation(experts), random.permutation(ranked))


def experts_in_use(tokens: int, experts: int, top_k: int, skew: int) -> int:
    """How many experts a route of `routes` has."""
    return len(np.unique(routes(np.random.default_rng(0), (tokens, top_k), experts, skew)))


@functools.lru_cache(maxsize=4)
def _distinct_tiles(format: str, depth: int) -> Array:
    shape = (_DISTINCT_TILES * TILE_ROWS, depth + -depth % RECORD_DEPTH)
    values = np.random.default_rng(depth).standard_normal(shape, np.float32)
    values[:, depth:] = 0
    return pack(round_to_nearest(values, format))


def _packed(format: str, random: Random, tiles: int, depth: int) -> Array:
    """Packing is slow, so a few tiles are repeated at random, each row with a factor of its own."""
    lines: Array = _distinct_tiles(format, depth)[random.integers(_DISTINCT_TILES, size=tiles)]
    factors = lines[:, :FACTOR_BYTES].view(np.float32)
    factors *= random.uniform(0.5, 1.25, factors.shape) * random.choice((-1, 1), factors.shape)
    return lines


def packed_gate_up(format: str, random: Random, shape: Shape, hidden: int) -> Array:
    return _packed(format, random, math.prod(shape[:3]) // TILE_ROWS, hidden).reshape(shape)


def packed_down(format: str, random: Random, shape: Shape, intermediate: int) -> Array:
    return _packed(format, random, math.prod(shape[:2]), intermediate).reshape(shape)


def skewed_routes(ids: Array, experts: int) -> Inputs:
    return {"ids": routes(np.random.default_rng(ids.size), ids.shape, experts, skew=200)}


def all_to_one_expert(ids: Array, weights: Array, experts: int, top_k: int) -> Inputs:
    """A token's slots then have the same errors, so the weights shrink to keep their sum small."""
    return {"ids": np.full_like(ids, experts - 1), "weights": weights / math.sqrt(top_k)}


def empty_experts(ids: Array, weights: Array, experts: int) -> Inputs:
    """Only every third expert has tokens, and the first has none if there are others."""
    return {"ids": np.minimum(ids // 3 * 3 + 1, experts - 1), "weights": weights / 2}


def skipped_slots(x: Array, ids: Array, weights: Array) -> Inputs:
    """Half of the slots have the id -1. Their weights are NaN, as are tokens with no other slot."""
    is_skipped = np.random.default_rng(ids.size).random(ids.shape) < 0.5
    is_skipped[1::5] = True
    return {
        "x": np.where(is_skipped.all(axis=1, keepdims=True), np.nan, x),
        "ids": np.where(is_skipped, -1, ids),
        "weights": np.where(is_skipped, np.nan, weights),
    }


def no_slots(ids: Array) -> Inputs:
    return {"ids": np.full_like(ids, -1)}


def one_nan_token(x: Array) -> Inputs:
    """The NaN must reach that token's output, and no other's."""
    x = x.copy()
    x[len(x) // 2, -1] = np.nan
    return {"x": x}


HARD = (skewed_routes, all_to_one_expert, empty_experts, skipped_slots, no_slots, one_nan_token)
