"""The search's loop, which is the same for real devices and for recorded times."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gemmery.search.budget import ROUND_KERNELS
from gemmery.search.space import SearchSpace
from gemmery.search.strategy import History, Strategy, Try, refinements

_MOST_SCREENS = 32  # the most that the model chooses for a problem in a round
_REFINEMENTS, _REFINING_PASSES = 8, 2
_CLOSING_ROUNDS = 2  # rounds that try the last kernels on other problems and options


class Evaluator(Protocol):
    @property
    def overlaps(self) -> bool:
        """Whether compilers may run while kernels are timed."""

    def compile(self, tries: Sequence[Try]) -> Callable[[], None]:
        """Start compiling the kernels. Return a function that waits for them."""

    def groups(self) -> Iterator[Sequence[int]]:
        """Yield every problem once, in groups that can stay set up together."""

    def screen(self, tries: Sequence[Try], history: History) -> None:
        """Measure the tries, and add each result to the history."""


@dataclass(frozen=True)
class Rounds:
    space: SearchSpace
    evaluator: Evaluator
    seed: int
    most_kernels: float
    size: int = ROUND_KERNELS  # kernels per round

    def run(self, history: History) -> Iterator[None]:
        """Yield after each round, until the budget is spent or no candidate is left."""
        ahead: tuple[list[Try], Callable[[], None]] | None = None
        closing = 0
        while closing < _CLOSING_ROUNDS:
            strategy = Strategy(self.space, history, self.seed)
            fresh, wait = ahead or self._start(strategy, history, [])
            if self.evaluator.overlaps and fresh:
                ahead = self._start(strategy, history, fresh)
            wait()
            closing += len(history.kernels) >= self.most_kernels
            if not self._measure(strategy, history, fresh):
                return
            yield

    def _start(
        self, strategy: Strategy, history: History, pending: Sequence[Try]
    ) -> tuple[list[Try], Callable[[], None]]:
        spent = len(history.kernels) + len(pending)
        size = self.size if spent else min(self.size, ROUND_KERNELS)  # for an early first result
        tries = strategy.new_kernels(int(min(size, self.most_kernels - spent)), pending)
        return tries, self.evaluator.compile(tries)

    def _measure(self, strategy: Strategy, history: History, fresh: Sequence[Try]) -> bool:
        """Run one round's screens. Return False if there was nothing to screen."""
        before = history.screens
        count = min(2 * self.size, _MOST_SCREENS)
        for problems in self.evaluator.groups():
            tries = [each for p in problems for each in strategy.screens(fresh, p, count)]
            self.evaluator.screen(tries, history)
            for _ in range(_REFINING_PASSES):
                tries = [
                    each
                    for problem in problems
                    for each in refinements(self.space, history, problem, _REFINEMENTS, self.seed)
                ]
                self.evaluator.screen(tries, history)
        return history.screens > before
