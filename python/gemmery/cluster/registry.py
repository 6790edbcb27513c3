"""Chooses the workers of a build: those whose compiler or device matches the majority's."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gemmery.cluster.scheduler import Call, Scheduler, WorkerGone
from gemmery.errors import BuildError, Interrupted
from gemmery.progress import Progress

Item = TypeVar("Item")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Offer(Generic[Item]):
    """A worker's compiler, or one of its devices."""

    identity: str
    item: Item


def most_common(offers: Sequence[Offer[Item]]) -> Offer[Item]:
    """Pick the most common offer. Ties go by name, so that the choice is the same in every run."""
    votes = Counter(offer.identity for offer in offers)
    return max(offers, key=lambda offer: (votes[offer.identity], offer.identity))


class NoWorker(BuildError):
    pass


class WorkerRegistry(Generic[Item]):
    """Queries each worker that declares a resource, including those that join later.

    The query is called with the amount that the worker declares, and then `arguments`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        progress: Progress,
        resource: str,
        query: Callable[..., Sequence[Offer[Item]]],
        *arguments: object,
    ) -> None:
        self.resource = resource
        self._scheduler, self._progress = scheduler, progress
        self._query, self._arguments = query, arguments
        self._lock = threading.RLock()
        self._asked: dict[str, Call] = {}
        self._offers: dict[str, Sequence[Offer[Item]]] = {}
        self._refusals: dict[str, str] = {}
        self._standard: Offer[Item] | None = None

    def standard(self) -> Offer[Item]:
        """Return the most common offer at the first call. It stays fixed for the whole build."""
        with self._lock:
            if self._standard is None:
                self._standard = most_common([offer for _, offer in self._await(self._all_offers)])
                self.admitted()
            return self._standard

    def admitted(self) -> list[tuple[str, Item]]:
        """List the items that match the standard, each with its worker's address."""
        with self._lock:
            standard = self.standard().identity
            offers = self._gather()
            for worker, offer in offers:
                if offer.identity != standard:
                    self._refuse(worker, f"it has {offer.identity}, and this build uses {standard}")
            return [(worker, o.item) for worker, o in offers if o.identity == standard]

    def await_admitted(self) -> list[tuple[str, Item]]:
        return self._await(self.admitted)

    def ask_again(self) -> None:
        with self._lock:
            self._offers.clear()

    def _all_offers(self) -> list[tuple[str, Offer[Item]]]:
        offers = self._gather()
        while self._asked:
            next(iter(self._asked.values())).wait()
            offers = self._gather()
        return offers

    def _gather(self) -> list[tuple[str, Offer[Item]]]:
        present = self._scheduler.offering(self.resource)
        for worker in present.keys() - self._offers.keys() - self._asked.keys():
            self._asked[worker] = self._scheduler.start(
                [worker], None, self._query, present[worker], *self._arguments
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
        except Exception as error:  # any error is possible, since the worker may lack Gemmery
            self._scheduler.check()
            self._refuse(worker, str(error))
            return ()
        return offers

    def _refuse(self, worker: str, cause: str) -> None:
        self._refusals[worker] = cause
        self._progress.note_once(f"Refused the {self.resource} of worker {worker}: {cause}")

    def _await(self, find: Callable[[], list[Found]]) -> list[Found]:
        deadline = time.monotonic() + self._scheduler.grace_seconds
        where = f"dask={self._scheduler.address}"
        while not (found := find()):
            with self._lock:
                present = self._scheduler.offering(self.resource)
                refused = [self._refusals[w] for w in present if w in self._refusals]
                if refused and len(refused) == len(present) and self._standard is None:
                    raise NoWorker(f"{where}: every {self.resource} was refused: {refused[0]}")
                if time.monotonic() > deadline and not self._asked:
                    raise NoWorker(
                        f"{where}: no usable worker declares the resource {self.resource}; "
                        f"start one with --resources {self.resource}=1"
                    )
            self._progress.note_once(f"Waiting for a worker with the resource {self.resource}")
            self._scheduler.pause()
        return found
