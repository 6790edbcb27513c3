"""Progress and notes on stderr, as a bar on a terminal and as plain lines elsewhere."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5
_FEWEST_STEPS, _LEAST_SHARE, _MOST_DISAGREEMENT = 4, 0.15, 1.5


def seconds_left(marks: Sequence[tuple[float, int]], total: int) -> float | None:
    """Estimate from each time at which the count rose, or give None until the pace is steady.

    The wait for the first step is left out, since it includes start-up and a whole wave of jobs.
    """
    if len(marks) < _FEWEST_STEPS or marks[-1][1] - marks[0][1] < _LEAST_SHARE * total:
        return None
    now, done = marks[-1]
    starts = marks[0], marks[len(marks) // 2]
    overall, lately = ((now - then) / (done - count) for then, count in starts)
    if max(overall, lately) > _MOST_DISAGREEMENT * min(overall, lately):
        return None
    return overall * (total - done)


class Progress:
    def __init__(self, verbose: bool = False) -> None:
        self.counts: Counter[str] = Counter()
        self._verbose = verbose
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._bar: bars.Progress | None = None
        self._stage = ""
        self._shows_stages = True
        self._done = 0
        self._marks: list[tuple[float, int]] = []
        self._last_line = 0.0

    def note(self, message: str) -> None:
        self._console.print(message)

    def note_once(self, message: str, key: str | None = None) -> None:
        with self._lock:
            if (key or message) not in self._said:
                self._said.add(key or message)
                self.note(message)

    def command(self, line: str) -> None:
        if self._verbose:
            self.note(line)

    def count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    @contextmanager
    def without_stages(self) -> Iterator[None]:
        """Hide the stages, for work that repeats them and reports its own progress."""
        self._shows_stages = False
        try:
            yield
        finally:
            self._shows_stages = True

    def advance(self, stage: str, done: int, total: int) -> None:
        if not self._shows_stages:
            return
        with self._lock:
            now = time.monotonic()
            if stage != self._stage:
                self.finish()
                self._stage, self._last_line, self._done, self._marks = stage, now, done, []
                self._start(total)
            if done > self._done:
                self._done = done
                self._marks.append((now, done))
            seconds = seconds_left(self._marks, total)
            left = "" if seconds is None else f", about {max(seconds, 1):.0f} s left"
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=done, total=total, left=left)
            elif now - self._last_line >= _SECONDS_BETWEEN_LINES and self._marks:
                self.note(f"{stage}: {done} of {total}{left}")
                self._last_line = now

    def finish(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.stop()
            self._bar, self._stage = None, ""

    def _start(self, total: int) -> None:
        if not sys.stderr.isatty():
            self.note(f"{self._stage}...")
            return
        self._bar = bars.Progress(
            bars.TextColumn(self._stage),
            bars.BarColumn(),
            bars.TextColumn("{task.completed} of {task.total}{task.fields[left]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,  # drawing competes with cpu kernels being timed
        )
        self._bar.add_task(self._stage, total=total, left="")
        self._bar.start()
