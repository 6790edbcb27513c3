"""Times candidates on one workload, and checks what every timed launch wrote."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gemmery.bench.verification.mismatches import WrongResult
from gemmery.bench.verification.plans import PlannedCandidate
from gemmery.bench.workload import Workload
from gemmery.contracts.operation import Launch
from gemmery.results.measurement import Measurement, Status
from gemmery.runtime.dtypes import DTYPES

_MOST_SCREEN_SAMPLES = 7


@dataclass(frozen=True)
class Timed:
    """A candidate to time, or a baseline, whose results are not checked."""

    launch: Launch
    candidate: PlannedCandidate | None = None

    @classmethod
    def of(cls, workload: Workload, candidate: PlannedCandidate) -> "Timed":
        return cls(workload.launcher(candidate), candidate)


class _Replay:
    """A batch of launches of one candidate or baseline, which is timed repeatedly."""

    def __init__(self, workload: Workload, timed: Timed, launches: int, held: ExitStack) -> None:
        self.samples: list[float] = []  # seconds per launch
        self._workload, self._timed, self._launches = workload, timed, launches
        self._clock_mhz: int | None = None
        self._used = workload.take(launches) if workload.device.replays_graphs else []
        self._timer = held.enter_context(workload.device.timer(self._enqueue))

    def _enqueue(self) -> None:
        for index in self._used:
            if self._workload.timing == "behind":
                self._workload.device.launch_small_kernel()
            self._timed.launch(index)

    def sample(self, pause: float = 0) -> None:
        workload, candidate = self._workload, self._timed.candidate
        if not workload.device.replays_graphs:
            self._used = workload.take(self._launches)
        if candidate:
            candidate.poison_workspace()
        workload.flush_cache()
        time.sleep(pause)
        self.samples.append(self._timer() / self._launches)
        if len(self.samples) == 1:
            self._clock_mhz = workload.device.clock_mhz()
        if candidate:
            try:
                workload.check(self._used, candidate)
            except WrongResult as error:
                raise WrongResult(f"while it was timed, on inputs that change: {error}") from None
        workload.renew(self._used)

    def measurement(self) -> Measurement:
        return summarise(self._workload, self.samples, self._clock_mhz)


def screen(workload: Workload, candidate: PlannedCandidate) -> Measurement:
    """Verify and time a candidate. Raise WrongResult if it is wrong alone or in a batch."""
    method, timed = workload.device.info.method, Timed.of(workload, candidate)
    workload.verify(workload.integers, timed.launch, candidate)
    comparison, rough = workload.verify(workload.timed[0], timed.launch, candidate)

    launches = workload.replay_length(rough, method.screen_replay)
    with ExitStack() as held:
        replay = _Replay(workload, timed, launches, held)
        while len(replay.samples) < 2 or (
            launches * sum(replay.samples) < method.screen_budget
            and len(replay.samples) < _MOST_SCREEN_SAMPLES
        ):
            replay.sample()
    return replace(
        replay.measurement(),
        non_zero=comparison.non_zero,
        max_rel=comparison.max_rel,
        cost=candidate.call.cost,
    )


def interleave(
    workload: Workload,
    contenders: Sequence[Timed],
    announce: Callable[[int], None] = lambda index: None,
    rounds: int | None = None,
) -> list[Measurement]:
    """Time the contenders in rounds, with a pause before each and a rotating order.

    A WrongResult belongs to the contender that was announced last.
    """
    device, method = workload.device, workload.device.info.method
    with ExitStack() as held:
        roughs, replays = [], []
        for index, timed in enumerate(contenders):
            announce(index)
            device.stopwatch(functools.partial(timed.launch, 0))()
            workload.renew([0])
            shortest = _Replay(workload, timed, workload.replay_length(1, 0), held)
            shortest.sample()
            roughs += shortest.samples
        # All contenders get the same number of launches in a replay.
        count = workload.replay_length(min(roughs), method.final_replay)
        for index, timed in enumerate(contenders):
            announce(index)
            replays.append(_Replay(workload, timed, count, held))
        for first in range(rounds or method.final_rounds):
            for turn in range(len(contenders)):
                announce(index := (first + turn) % len(contenders))
                replays[index].sample(method.final_pause)
    return [replay.measurement() for replay in replays]


def summarise(workload: Workload, samples: Sequence[float], clock_mhz: int | None) -> Measurement:
    lower, median, upper = statistics.quantiles(samples, method="inclusive")
    info = workload.device.info
    # The peak is for 16-bit types, and narrower types are proportionally faster.
    narrowest = min(16, *(DTYPES[operand.dtype].bits for operand in workload.operands))
    for amount, peak, unit in (
        (workload.flops, info.peak_flops * 16 / narrowest, "TFLOP/s"),
        (workload.least_bytes, info.peak_bytes, "TB/s"),
    ):
        if peak is not None and amount > peak * median:
            rate = amount / max(median, 1e-12) / 1e12
            return Measurement(
                Status.WRONG, f"{rate:.4g} {unit} is above the device's peak of {peak / 1e12:.4g}"
            )
    return Measurement(
        Status.OK, "", median * 1e3, len(samples), (upper - lower) / median, clock_mhz
    )
