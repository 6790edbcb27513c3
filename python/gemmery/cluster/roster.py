"""Which workers a build uses: those that agree with the majority on what they have."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gemmery.cluster.link import Call, Link, WorkerGone
from gemmery.errors import BuildError, Interrupted
from gemmery.progress import Progress

Item = TypeVar("Item")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Offer(Generic[Item]):
    """A worker's compiler, or one of its devices."""

    identity: str
    item: Item


def commonest(offers: Sequence[Offer[Item]]) -> Offer[Item]:
    """The name breaks a tie, so that the choice does not change between runs."""
    votes = Counter(offer.identity for offer in offers)
    return max(offers, key=lambda offer: (votes[offer.identity], offer.identity))


class NoWorker(BuildError):
    pass


class Roster(Generic[Item]):
    """Asks each worker that declares a resource, also one that joins later.

    The question is given the amount that the worker declares, and then `arguments`.
    """

    def __init__(
        self,
        link: Link,
        progress: Progress,
        resource: str,
        question: Callable[..., Sequence[Offer[Item]]],
        *arguments: object,
    ) -> None:
        self.resource = resource
        self._link, self._progress = link, progress
        self._question, self._arguments = question, arguments
        self._turn = threading.RLock()
        self._asked: dict[str, Call] = {}
        self._offers: dict[str, Sequence[Offer[Item]]] = {}
        self._refusals: dict[str, str] = {}
        self._standard: Offer[Item] | None = None

    def standard(self) -> Offer[Item]:
        """What most have when it is first asked. It holds for the whole build."""
        with self._turn:
            if self._standard is None:
                self._standard = commonest([offer for _, offer in self._await(self._all_offers)])
                self.admitted()
            return self._standard

    def admitted(self) -> list[tuple[str, Item]]:
        """Each item with its worker's address, as of now."""
        with self._turn:
            standard = self.standard().identity
            offers = self._gather()
            for worker, offer in offers:
                if offer.identity != standard:
                    self._refuse(worker, f"it has {offer.identity}, and this build uses {standard}")
            return [(worker, o.item) for worker, o in offers if o.identity == standard]

    def await_admitted(self) -> list[tuple[str, Item]]:
        return self._await(self.admitted)

    def ask_again(self) -> None:
        with self._turn:
            self._offers.clear()

    def _all_offers(self) -> list[tuple[str, Offer[Item]]]:
        offers = self._gather()
        while self._asked:
            next(iter(self._asked.values())).wait()
            offers = self._gather()
        return offers

    def _gather(self) -> list[tuple[str, Offer[Item]]]:
        present = self._link.offering(self.resource)
        for worker in present.keys() - self._offers.keys() - self._asked.keys():
            self._asked[worker] = self._link.start(
                [worker], None, self._question, present[worker], *self._arguments
            )
        for worker in [worker for worker, call in self._asked.items() if call.is_over()]:
            self._offers[worker] = self._answer(worker, self._asked.pop(worker))
        return [(w, offer) for w in sorted(present) for offer in self._offers.get(w, ())]

    def _answer(self, worker: str, call: Call) -> Sequence[Offer[Item]]:
        try:
            offers: Sequence[Offer[Item]] = call.take()
        except WorkerGone:
            return ()
        except Interrupted:
            raise
        except Exception as error:  # of any kind: it may have no Gemmery at all
            self._link.check()
            self._refuse(worker, str(error))
            return ()
        return offers

    def _refuse(self, worker: str, cause: str) -> None:
        self._refusals[worker] = cause
        self._progress.note_once(f"Refused the {self.resource} of worker {worker}: {cause}")

    def _await(self, find: Callable[[], list[Found]]) -> list[Found]:
        deadline = time.monotonic() + self._link.patience
        where = f"dask={self._link.address}"
        while not (found := find()):
            with self._turn:
                present = self._link.offering(self.resource)
                refused = [self._refusals[w] for w in present if w in self._refusals]
                if refused and len(refused) == len(present) and self._standard is None:
                    raise NoWorker(f"{where}: every {self.resource} was refused: {refused[0]}")
                if time.monotonic() > deadline and not self._asked:
                    raise NoWorker(
                        f"{where}: no usable worker declares the resource {self.resource}; "
                        f"start one with --resources {self.resource}=1"
                    )
            self._progress.note_once(f"Waiting for a worker with the resource {self.resource}")
            self._link.pause()
        return found
