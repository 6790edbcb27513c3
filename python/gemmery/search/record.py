"""What a search has tried, and what that cost. The times themselves are in the journal."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from gemmery.errors import BuildError
from gemmery.files import digest, write_atomically
from gemmery.search.budget import Budget
from gemmery.search.space import Grid
from gemmery.search.strategy import Try


@dataclass(frozen=True)
class RoundTotals:
    """The totals at the end of a round."""

    tries: int
    kernels: int
    seconds: float


class Record:
    def __init__(self, path: Path, grids: Sequence[Grid]) -> None:
        self._path, self._grids = path, grids
        self.tries: list[Try] = []
        self.rounds: list[RoundTotals] = []
        self.is_finished = False  # the search was not interrupted
        self.is_exhausted = False  # no candidate worth trying is left
        self.seconds_used = 0.0  # includes the time reserved for the final rounds
        try:
            self._read()
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise BuildError(
                f"{path} is damaged ({error!r}); remove it to search again, which keeps the "
                "measurements"
            ) from None

    def _read(self) -> None:
        stored = json.loads(self._path.read_bytes())
        for grid, point, setting, problem in stored["tries"]:
            # A rule that has since been tightened may reject the point.
            if candidate := self._grids[grid].at(tuple(point), tuple(setting)):
                self.tries.append(Try(candidate, problem))
        self.rounds = [RoundTotals(*each) for each in stored["rounds"]]
        self.is_finished, self.is_exhausted = stored["finished"], stored["exhausted"]
        self.seconds_used = float(stored["seconds"])

    def _plain_tries(self) -> list[object]:
        numbers = {grid: number for number, grid in enumerate(self._grids)}
        pairs = ((each.candidate, each.problem) for each in self.tries)
        return [(numbers[c.grid], c.point, c.setting, problem) for c, problem in pairs]

    def write(self) -> None:
        stored = {
            "finished": self.is_finished,
            "exhausted": self.is_exhausted,
            "seconds": self.seconds_used,
            "rounds": [astuple(each) for each in self.rounds],
            "tries": self._plain_tries(),
        }
        write_atomically(self._path, json.dumps(stored, separators=(",", ":")) + "\n")

    @property
    def identity(self) -> str:
        return digest(self._path.name, self._plain_tries())[:16]

    @property
    def spent(self) -> RoundTotals:
        return self.rounds[-1] if self.rounds else RoundTotals(0, 0, 0)

    def end_round(self, seconds: float) -> None:
        """Record a round that took `seconds`."""
        kernels = len({each.candidate.kernel for each in self.tries})
        self.seconds_used += seconds
        total = round(self.spent.seconds + seconds, 3)
        self.rounds.append(RoundTotals(len(self.tries), kernels, total))
        self.write()

    def has_spent(self, budget: Budget) -> bool:
        has_kernels = self.is_finished and self.spent.kernels >= budget.kernels
        return self.is_exhausted or has_kernels or self.seconds_used >= budget.seconds
