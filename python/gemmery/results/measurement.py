"""The outcome of one candidate on one problem."""

from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    UNSUPPORTED = "unsupported"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    BUILD_FAILED = "build_failed"


FAILURES = (Status.WRONG, Status.CRASHED, Status.TIMEOUT, Status.BUILD_FAILED)


@dataclass(frozen=True)
class Measurement:
    status: str
    detail: str = ""
    latency_ms: float | None = None
    samples: int | None = None
    spread: float | None = None  # the interquartile range over the median
    clock_mhz: int | None = None
    non_zero: int | None = None
    max_rel: float | None = None
    cost: float | None = None  # the kernel's own estimate, for dispatch
    in_trials: bool = False  # the candidate passed the screen, but failed a trial
    # What the operation's code read while it ran. The result is valid while that is unchanged.
    reads: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_final(self) -> bool:
        """Whether the result is reproducible, and so worth storing."""
        if self.status == Status.UNSUPPORTED:
            return not self.detail.startswith("memory:")
        return self.status in (Status.OK, Status.WRONG)
