"""Detects a kernel that truncates its 16-bit results, which the default tolerance would pass."""

from dataclasses import dataclass, field

import numpy as np

from gemmery.bench.verification.mismatches import NearMiss
from gemmery.contracts.operands import Array

SAMPLED_ELEMENTS = 512
_LEAST_EVIDENCE, _LEAST_SHARE = 12, 0.97


@dataclass
class Roundings:
    """Evidence of truncation, gathered over all trials since one result may be too small."""

    # Whether each result that should round away from zero was truncated. The keys are significands,
    # because trials repeat their inputs at other scales.
    _truncated: dict[float, bool] = field(default_factory=dict)

    def add(self, found: Array, expected: Array) -> None:
        """Add some results. Raise NearMiss once nearly all that should round up were truncated."""
        with np.errstate(all="ignore"):
            nearest = expected.astype(found.dtype)
            rounds_up = np.isfinite(nearest) & (abs(nearest.astype(float)) > abs(expected))
            rounds_up &= abs(expected) > 2.0**-100
        is_below = found.view(np.uint16)[rounds_up] == nearest.view(np.uint16)[rounds_up] - 1
        self._truncated.update(zip(np.frexp(abs(expected[rounds_up]))[0], is_below, strict=True))
        count, truncated = len(self._truncated), sum(self._truncated.values())
        if count >= _LEAST_EVIDENCE and truncated >= _LEAST_SHARE * count:
            raise NearMiss(
                f"it truncates its results, where it should round them to the nearest: {truncated} "
                f"of {count} were a last place too small. To allow that, state a `tolerance`"
            )
