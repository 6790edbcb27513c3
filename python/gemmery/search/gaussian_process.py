"""Bayesian optimisation of one problem's speed, for a space whose families have no estimate.

A forest is sure of itself far from its data, so it stays in the first good region that it finds.
A Gaussian process knows what it has not seen.
"""

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmery.search.space import Candidate, other_kernels
from gemmery.search.surrogate import Features, Times

Array = NDArray[np.float64]
_MOST_ROWS = 256  # A fit takes the cube of this.
_FITTING_STEPS = 10
_LEADERS = 2
# The prior on the logarithms of the distances' weights, of the signal and of the noise.
_LOG_WEIGHT, _LOG_SIGNAL, _LOG_NOISE, _PRIOR_DEVIATION = math.log(0.2), 0.0, -4.0, 1.5
_OPTIMISM = 2  # Speeds have heavier tails than a normal distribution, so deviations are widened.


def by_expected_improvement(
    features: Features,
    times: Times,
    pending: Sequence[Candidate],
    pool: Sequence[Candidate],
    rng: random.Random,
) -> Iterator[Candidate]:
    """Rank the pool. Each pick counts as tried for the later ones, so a round's picks spread out.

    Picks alternate between the leader's neighbours, which the model may misjudge, and any point
    that differs from the leader in a random parameter, which is the way out of a local optimum.
    """
    from scipy.special import ndtr

    tried = sorted(times, key=times.__getitem__)
    if len(tried) > _MOST_ROWS:
        tried[_MOST_ROWS // 2 :] = rng.sample(tried[_MOST_ROWS // 2 :], _MOST_ROWS // 2)
    table = features.of_values([*tried, *pending, *pool]).astype(float)
    spans = np.ptp(table, axis=0)
    if not spans.any():
        yield from pool
        return
    table = table[:, spans > 0] / spans[spans > 0]
    speeds = 1 / np.array([times[each] for each in tried])
    speeds = (speeds - speeds.mean()) / (speeds.std() or 1)
    untried = table[len(tried) :]
    posterior = _Posterior(table[: len(tried)], speeds, untried)
    for index in range(len(pending)):
        posterior.assume_tried(index)
    left = np.arange(len(untried)) >= len(pending)
    # Once a leader's neighbours have all been tried, those of the next best follow.
    neighbourhoods = [set(other_kernels(leader)) for leader in tried[:_LEADERS]]
    nears = np.array([[each in its for each in (*pending, *pool)] for its in neighbourhoods])
    for turn in range(len(pool)):
        deviation = _OPTIMISM * np.sqrt(np.maximum(posterior.variance, 1e-9))
        z = (posterior.mean - speeds[0]) / deviation
        gain = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        column = rng.randrange(table.shape[1])
        choices = [untried[:, column] != table[0, column]] if turn % 2 else nears
        wanted = next((left & each for each in choices if (left & each).any()), left)
        pick = int(np.where(wanted, gain, -1).argmax())
        left[pick] = False
        yield pool[pick - len(pending)]
        posterior.assume_tried(pick)


class _Posterior:
    """The mean and variance of the speed at each untried point.

    The covariance falls with how far apart each column's values are, and with whether they differ
    at all. The second term serves parameters such as a vector width, whose effect is not smooth.
    """

    def __init__(self, tried: Array, speeds: Array, untried: Array) -> None:
        from scipy.linalg import cholesky, solve_triangular
        from threadpoolctl import threadpool_limits

        self._untried = untried
        with threadpool_limits(1):  # Threads would wait for cores that the compilers hold.
            *weights, self._signal, self._noise = _fitted(tried, speeds)
            self._gap_weights, self._change_weights = np.reshape(weights, (2, -1))
            noise = self._noise * np.eye(len(tried))
            root = cholesky(self._covariance(tried, tried) + noise, lower=True)
            self._explained = solve_triangular(root, self._covariance(tried, untried), lower=True)
            self.mean = solve_triangular(root, speeds, lower=True) @ self._explained
        self.variance = self._signal - (self._explained**2).sum(axis=0)

    def _covariance(self, a: Array, b: Array) -> Array:
        from scipy.spatial.distance import cdist

        gaps = cdist(a, b, "cityblock", w=self._gap_weights)
        changes = cdist(a, b, "hamming", w=self._change_weights) * self._change_weights.sum()
        return np.asarray(self._signal * np.exp(-gaps - changes))

    def assume_tried(self, index: int) -> None:
        """Lower the variances as a measurement of this point would, whatever it gave."""
        prior = self._covariance(self._untried[[index]], self._untried)[0]
        shared = prior - np.einsum("i,ij->j", self._explained[:, index], self._explained)
        row = shared / math.sqrt(max(self.variance[index], 0) + self._noise)
        self._explained = np.vstack([self._explained, row])
        self.variance -= row**2


def _fitted(table: Array, speeds: Array) -> Array:
    """The most probable weights of each column's gaps and changes, then the signal and noise."""
    from scipy.linalg import cho_factor, cho_solve
    from scipy.optimize import minimize

    gaps = abs(table.T[:, :, None] - table.T[:, None, :]).reshape(table.shape[1], -1)
    distances, identity = np.vstack([gaps, gaps > 0]), np.eye(len(table))
    prior = np.array([_LOG_WEIGHT] * len(distances) + [_LOG_SIGNAL, _LOG_NOISE])

    def loss_and_gradient(logs: Array) -> tuple[float, Array]:
        weights, (signal, noise) = np.exp(logs[:-2]), np.exp(logs[-2:])
        covariance = signal * np.exp(-weights @ distances).reshape(identity.shape)
        root = cho_factor(covariance + noise * identity)
        inverse = cho_solve(root, identity)
        solved, departure = inverse @ speeds, (logs - prior) / _PRIOR_DEVIATION
        loss = (speeds @ solved + departure @ departure) / 2 + np.log(np.diag(root[0])).sum()
        slope = (inverse - np.outer(solved, solved)) / 2
        scaled = (slope * covariance).ravel()
        gradient = np.r_[-weights * (distances @ scaled), scaled.sum(), noise * np.trace(slope)]
        return loss, gradient + departure / _PRIOR_DEVIATION

    bounds = [(mean - 4 * _PRIOR_DEVIATION, mean + 4 * _PRIOR_DEVIATION) for mean in prior]
    best = minimize(
        loss_and_gradient, prior, jac=True, bounds=bounds, options={"maxiter": _FITTING_STEPS}
    )
    return np.asarray(np.exp(best.x))
