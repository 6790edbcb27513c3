"""What defines a measurement: a candidate, its inputs and the timing method."""

from dataclasses import dataclass
from pathlib import Path

# Increase this whenever a change makes stored measurements incomparable with new ones.
METHOD_VERSION = 2
INITS = ("random", "integers", "identity")
# A timed launch follows a small kernel, as in a model, or the previous timed launch.
TIMINGS = ("behind", "chained")


@dataclass(frozen=True)
class Inputs:
    init: str = "random"
    seed: int = 0
    timing: str = "behind"


@dataclass(frozen=True)
class Candidate:
    """A kernel and its run-time options."""

    library: Path
    options: str = ""
    kernel: str | None = None  # in a library of several; None leaves the choice to the library
