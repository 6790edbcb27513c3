"""Runs a search's rounds within its budget. The final rounds and report are those of a sweep."""

import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event, Thread

from gemmery.errors import Interrupted
from gemmery.pipeline.evaluator import BuildEvaluator
from gemmery.pipeline.search_state import SearchState
from gemmery.pipeline.steps import Steps
from gemmery.results.journal import open_journal
from gemmery.search.rounds import Rounds
from gemmery.search.strategy import History, Try

_FALLBACKS = 3
_WATCH_SECONDS = 0.1


def search(steps: Steps, state: SearchState, jobs: int) -> None:
    """Run the search. Setting `steps.stop` ends it early, and keeps what was measured."""
    history = History(len(state.tasks))
    hint = " Ctrl-C goes on to the final rounds." * sys.stderr.isatty()
    steps.progress.note(f"Searching within {state.budget}.{hint}")
    with ExitStack() as held:
        held.enter_context(steps.progress.without_stages())
        journal = held.enter_context(open_journal(steps.selection.journal))
        compilers = ThreadPoolExecutor(jobs)
        held.callback(compilers.shutdown, cancel_futures=True)
        evaluator = BuildEvaluator(steps, state, journal, compilers)
        held.callback(evaluator.release_devices)
        held.callback(steps.stop.set)  # stops the compilers of a round that will not run
        try:
            if earlier := list(state.record.tries):
                evaluator.compile(earlier)()
                evaluator.screen(earlier, history)
                evaluator.release_devices()
            size = state.budget.round_kernels(len(state.tasks), jobs)
            rounds = Rounds(state.space, evaluator, state.seed, state.budget.kernels, size)
            with _deadline(state, evaluator, steps.stop) as is_time_up:
                _spend(steps, state, rounds, history, is_time_up)
        except Interrupted:
            if not state.record.tries:
                raise


@contextmanager
def _deadline(state: SearchState, evaluator: BuildEvaluator, stop: Event) -> Iterator[Event]:
    """Set `stop` and the yielded event once the remaining time is needed to finish the run.

    Every kind of kernel is tried first, so that each problem has a candidate.
    """
    began, allowed = time.monotonic(), state.budget.seconds - state.record.seconds_used
    kinds = {problem.kind for problem in state.space.problems}
    passed, over = Event(), Event()

    def watch() -> None:
        while not (passed.is_set() or over.wait(_WATCH_SECONDS)):
            kept = min(evaluator.seconds_to_finish(), allowed / 2)
            if time.monotonic() - began > allowed - kept and evaluator.kinds_tried >= kinds:
                passed.set()
                stop.set()

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield passed
    finally:
        over.set()
        watcher.join()


def _spend(
    steps: Steps, state: SearchState, rounds: Rounds, history: History, is_time_up: Event
) -> None:
    record, budget = state.record, state.budget
    record.is_finished, began = False, time.monotonic()
    try:
        for _ in rounds.run(history):
            record.end_round(time.monotonic() - began)
            began = time.monotonic()
            steps.progress.note(_describe_round(state, history))
    except Interrupted:
        if record.tries:
            record.tries += _fallback_tries(state, history)
            if len(record.tries) > record.spent.tries:
                record.end_round(time.monotonic() - began)
                steps.progress.note(_describe_round(state, history))
            if is_time_up.is_set():
                record.is_finished, record.seconds_used = True, budget.seconds
            record.write()
        raise
    record.is_finished, record.is_exhausted = True, len(history.kernels) < budget.kernels
    record.write()


def _fallback_tries(state: SearchState, history: History) -> list[Try]:
    """Give the best candidates of other problems to each problem that was never screened."""
    problems = state.space.problems
    leaders = (each for p in range(len(problems)) for each in history.leaders(p, 1))
    known = dict.fromkeys((*leaders, *history.kernels.values()))
    return [
        Try(candidate, number)
        for number, problem in enumerate(problems)
        if not history.times[number]
        for candidate in [c for c in known if c.grid.kind == problem.kind][:_FALLBACKS]
    ]


def _describe_round(state: SearchState, history: History) -> str:
    spent = state.record.spent
    line = (
        f"Round {len(state.record.rounds)}: {spent.kernels} kernels and {spent.tries:,} screens "
        f"in {spent.seconds:.0f} s"
    )
    leaders = ((times, history.leaders(p, 1)) for p, times in enumerate(history.times))
    if not (logs := [math.log(times[leader]) for times, its in leaders for leader in its]):
        return f"{line}; nothing has passed yet."
    mean = f" (geometric mean of {len(logs)} problems)" if len(history.times) > 1 else ""
    return f"{line}; the best takes {math.exp(sum(logs) / len(logs)):.4g} ms{mean}."
