"""Runs checks in several workers on one device, since the host bounds a check of small operands."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.operation import Operation
from gemmery.machine import available_memory

_MEMORY_FOR_A_WORKER = 8 << 30  # on the device and on the host
_MOST_OPERAND_BYTES = 256 << 20  # Its copies and its reference then fit in a worker's memory.
_SECONDS_WORTH_MORE_WORKERS = 10.0  # Importing PyTorch can take a worker half as long.


class Check(NamedTuple):
    operation: Operation
    scope: Scope
    run: Callable[[Supervisor], object]

    @property
    def may_need_much_memory(self) -> bool:
        """A user's reference always may."""
        if self.scope.beyond or self.operation.checker.is_users:
            return True
        operands = self.operation.signature.operands(self.scope.case) if self.scope.case else ()
        return sum(operand.bytes for operand in operands) > _MOST_OPERAND_BYTES


def run_checks(supervisor: Supervisor, checks: Iterable[Check]) -> None:
    """Run every check once, in any order. The first error stops those that have not begun."""
    shared: deque[Check] = deque()
    alone: list[Check] = []
    for check in checks:
        is_alone = supervisor.most_workers == 1 or check.scope.is_timed
        (alone if is_alone or check.may_need_much_memory else shared).append(check)
    _run_side_by_side(supervisor, shared)
    for check in alone:
        if supervisor.assistants and check.may_need_much_memory:
            supervisor.dismiss_assistants()
        check.run(supervisor)


def _run_side_by_side(supervisor: Supervisor, queue: deque[Check]) -> None:
    futures: list[Future[None]] = []
    ends: list[float] = []  # of this worker's checks; the first one's time includes its start

    def share_if_worthwhile() -> None:
        if not supervisor.assistants and len(ends) > 1:
            seconds_left = (ends[-1] - ends[0]) / (len(ends) - 1) * len(queue)
            if seconds_left > _SECONDS_WORTH_MORE_WORKERS:
                for _ in range(min(_room_for_workers(supervisor), len(queue)) - 1):
                    supervisor.add_assistant()
        if not futures:
            futures.extend(
                x.thread.submit(_drain, queue, x.supervisor) for x in supervisor.assistants
            )

    try:
        while check := _next(queue):
            share_if_worthwhile()
            check.run(supervisor)
            ends.append(time.monotonic())
    finally:
        queue.clear()
        wait(futures)
    for future in futures:
        future.result()


def _drain(queue: deque[Check], supervisor: Supervisor) -> None:
    try:
        while check := _next(queue):
            check.run(supervisor)
    finally:
        queue.clear()


def _next(queue: deque[Check]) -> Check | None:
    with suppress(IndexError):  # Another thread may take the last one at any moment.
        return queue.popleft()
    return None


def _room_for_workers(supervisor: Supervisor) -> int:
    with suppress(WorkerFailure):  # The next check reports a device that has failed.
        free = min(int(supervisor.call("free_bytes")), available_memory())
        return min(supervisor.most_workers, free // _MEMORY_FOR_A_WORKER)
    return 1
