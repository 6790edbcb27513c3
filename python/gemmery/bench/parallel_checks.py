"""Runs checks in several workers on one device, since the host bounds a check of small operands."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from gemmery.bench.supervisor import Supervisor, WorkerFailure
from gemmery.bench.verification.trials import Scope
from gemmery.contracts.operation import Operation
from gemmery.machine import available_memory

_MEMORY_FOR_A_WORKER = 8 << 30  # on the device and on the host
_MOST_OPERAND_BYTES = 256 << 20  # Its copies and its reference then fit in a worker's memory.
_SECONDS_WORTH_MORE_WORKERS = 6.0  # A worker that imports PyTorch takes nearly as long to start.


class Check(NamedTuple):
    operation: Operation
    scope: Scope
    run: Callable[[Supervisor], object]

    @property
    def needs_whole_device(self) -> bool:
        """Whether it takes times or may need much memory, as a user's reference always may."""
        if self.scope.is_timed or self.scope.beyond or self.operation.checker.is_users:
            return True
        operands = self.operation.signature.operands(self.scope.case) if self.scope.case else ()
        return sum(operand.bytes for operand in operands) > _MOST_OPERAND_BYTES


def run_checks(supervisor: Supervisor, checks: Iterable[Check]) -> None:
    """Run every check once, in any order. The first error stops those that have not begun."""
    shared: deque[Check] = deque()
    alone: list[Check] = []
    for check in checks:
        (alone if supervisor.most_workers == 1 or check.needs_whole_device else shared).append(
            check
        )
    _run_side_by_side(supervisor, shared)
    for check in alone:
        check.run(supervisor)


def _run_side_by_side(supervisor: Supervisor, queue: deque[Check]) -> None:
    began, total = time.monotonic(), len(queue)
    others: list[Future[None]] = []

    def in_another_worker() -> None:
        with supervisor.another() as other:
            _drain(queue, other, lambda: None)

    def add_workers_if_slow() -> None:
        seconds_left = (time.monotonic() - began) * len(queue) / (total - len(queue))
        if not others and seconds_left > _SECONDS_WORTH_MORE_WORKERS:
            count = min(_room_for_workers(supervisor) - 1, len(queue) - 1)
            others.extend(threads.submit(in_another_worker) for _ in range(count))

    with ThreadPoolExecutor(supervisor.most_workers) as threads:
        _drain(queue, supervisor, add_workers_if_slow)
    for future in others:
        future.result()


def _drain(queue: deque[Check], supervisor: Supervisor, after_each: Callable[[], None]) -> None:
    try:
        while check := _next(queue):
            check.run(supervisor)
            after_each()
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
