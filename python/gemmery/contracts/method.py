"""How each kind of device is timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """The settings for timing on one kind of device. Times are in seconds."""

    # Operand sets span this many last-level caches. Twice is not enough on a GPU, whose L2 keeps
    # part of a stream that is marked evict-first.
    rotations: int
    screen_replay: float
    screen_budget: float
    finalists: int
    final_replay: float
    final_pause: float  # a power-limited chip runs faster after a rest, so all get the same one
    final_rounds: int


METHODS = {
    "cpu": Method(3, 0.01, 0.05, finalists=3, final_replay=0.02, final_pause=0.01, final_rounds=9),
    "nvidia": Method(
        10, 0.0005, 0.001, finalists=6, final_replay=0.003, final_pause=0.006, final_rounds=9
    ),
    # An MI300X's last level is the 256 MB Infinity Cache, so fewer rotations span more.
    "amd": Method(
        3, 0.0005, 0.001, finalists=6, final_replay=0.003, final_pause=0.006, final_rounds=9
    ),
}
