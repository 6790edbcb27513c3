"""How many pipeline stages fit in a Hopper block's shared memory."""

from collections.abc import Callable

from gemmery.archs import ARCHS

SHARED_BYTES = ARCHS["sm_90a"].shared_bytes
SHARED_BYTES_OF_TWO = 113 * 1024  # for each of two blocks: the system keeps 1 KB a block
MOST_STAGES = 32


def stage_count(stages: int | str, shared_bytes: Callable[[int], int]) -> int:
    """Turns `full` and `half` into as many stages as fit, and at least 2."""
    if isinstance(stages, int):
        return stages
    budget = {"full": SHARED_BYTES, "half": SHARED_BYTES_OF_TWO}[stages]
    return max((n for n in range(2, MOST_STAGES + 1) if shared_bytes(n) <= budget), default=2)


def why_stages_fail(stages: int, shared_bytes: int) -> str | None:
    if stages < 2:
        return "it needs at least 2 stages"
    if shared_bytes > SHARED_BYTES:
        return f"{stages} stages need {shared_bytes} bytes, and a block has {SHARED_BYTES}"
    return None
