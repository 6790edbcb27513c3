"""Runs a budget= search before the graph is declared, so only tried kernels become nodes."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from SCons.Script import GetOption

from gemmery import DeviceError
from gemmery.errors import InputError, Interrupted
from gemmery.pipeline.search import search
from gemmery.pipeline.steps import Steps

from .signals import STOP_SIGNALS

_MEASURING = {"bench", "report", "compare", "package"}


def search_first(steps: Steps, targets: Sequence[str], dry: bool) -> None:
    """Run the search if a target measures. Other targets use the kernels tried so far."""
    selection, state = steps.selection, steps.selection.search
    if state is None or GetOption("clean"):
        return
    measuring = _MEASURING.intersection(targets)
    if measuring and not dry and not state.record.has_spent(state.budget):
        try:
            steps.device()
        except DeviceError:
            return  # the graph reports this, unless it can package stored results
        with _first_ctrl_c_ends_only_this(steps):
            search(steps, state, GetOption("num_jobs"))
        selection.take_searched_kernels(steps.progress)
        steps.libraries.forget_unselected()
    if not state.record.tries and not dry:
        raise InputError(
            f"the search has tried no kernel yet, so there is none for `{' '.join(targets)}`; "
            "run `bench` or `report` first, or leave budget= out"
        )


@contextmanager
def _first_ctrl_c_ends_only_this(steps: Steps) -> Iterator[None]:
    heard: list[int] = []

    def hear(number: int, frame: object) -> None:
        heard.append(number)
        steps.stop.set()

    wakeup = signal.set_wakeup_fd(-1)  # its listener would stop the whole build
    handlers = {number: signal.signal(number, hear) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        steps.stop.clear()
        signal.set_wakeup_fd(wakeup)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if set(heard) - {signal.SIGINT}:
        raise Interrupted
    if heard:
        steps.progress.note("The search was interrupted. Ctrl-C again skips the final rounds.")
