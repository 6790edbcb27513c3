"""The connection to a Dask scheduler, which lists its workers and makes calls to them."""

import asyncio
import atexit
import logging
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client, KilledWorker, Security
from distributed.comm import get_address_host_port

from gemmery.bench.supervisor import pickled
from gemmery.cluster.version import run_if_same, version
from gemmery.errors import BuildError, Interrupted
from gemmery.progress import Progress

POLL_SECONDS = 0.2
_WORKER_POLL_SECONDS = 0.5


class WorkerGone(BuildError):
    def __init__(self) -> None:
        super().__init__("its Dask worker has gone")


class _DeferredCall:
    """A call that runs when unpickled, so the scheduler sees only bytes and needs no Gemmery."""

    def __init__(self, call: bytes) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return run_if_same, (version(), self._call)


def _connect(address: str) -> Any:
    for name in ("distributed", "distributed.client"):  # the build reports these errors itself
        logging.getLogger(name).setLevel(logging.CRITICAL)
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
    try:
        credentials = Security().get_connection_args("client")
        if address.startswith("tls://") and credentials["ssl_context"] is None:
            raise ValueError(
                "it needs a certificate; set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, "
                "...__CLIENT__CERT and ...__CLIENT__KEY"
            )
        if credentials["require_encryption"] and not address.startswith("tls://"):
            raise ValueError("Dask is set to require encryption, so it must start with tls://")
        get_address_host_port(address)  # a Client given a bad address would hang on exit
        return Client(address, set_as_default=False, direct_to_workers=False)
    except (OSError, ValueError) as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise BuildError(f"dask={address}: cannot connect: {error}{cause}") from None


class Scheduler:
    def __init__(self, address: str, stop: threading.Event) -> None:
        self.address, self.stop = address, stop
        timeout = dask.config.get("distributed.comm.timeouts.connect")
        self.grace_seconds: float = parse_timedelta(timeout)  # how long to wait for a new worker
        self.client = _connect(address)
        atexit.register(self._close)
        self._workers = self._list_workers()
        threading.Thread(target=self._watch, daemon=True).start()

    def _close(self) -> None:
        with suppress(TimeoutError):  # the scheduler has gone
            self.client.close(timeout=2)

    def _list_workers(self) -> dict[str, Mapping[str, float]]:
        workers = self.client.scheduler_info(n_workers=-1).get("workers", {})
        return {address: worker["resources"] for address, worker in workers.items()}

    def _watch(self) -> None:
        with suppress(RuntimeError, futures.CancelledError):  # closed meanwhile
            while not self.stop.wait(_WORKER_POLL_SECONDS):
                self._workers = self._list_workers()

    def check(self) -> None:
        if self.stop.is_set():
            raise Interrupted
        if self.client.status != "running":
            raise BuildError(
                f"dask={self.address}: the scheduler has gone; the next run goes on from here"
            )

    def pause(self) -> None:
        time.sleep(POLL_SECONDS)
        self.check()

    def await_a_worker(self, progress: Progress) -> None:
        """Wait for a worker with no time limit, since a batch system may queue jobs for hours."""
        while not self._workers:
            progress.note_once(f"Waiting for a worker to join {self.address}")
            self.pause()

    def offering(self, resource: str) -> dict[str, int]:
        """Map each worker that declares the resource to its amount."""
        amounts = {worker: int(its.get(resource, 0)) for worker, its in self._workers.items()}
        return {worker: amount for worker, amount in amounts.items() if amount > 0}

    def has_any_of(self, workers: Collection[str]) -> bool:
        return not self._workers.keys().isdisjoint(workers)

    def start(
        self,
        workers: Collection[str],
        resource: str | None,
        function: Callable[..., Any],
        *arguments: object,
    ) -> "Call":
        """Start a call on one of these workers, holding one unit of the resource."""
        self.check()
        future = self.client.submit(
            pickle.loads,
            pickle.dumps(_DeferredCall(pickled((function, arguments)))),
            key=f"{function.__name__}-{uuid.uuid4().hex}",
            workers=list(workers),
            resources={resource: 1} if resource else None,
        )
        return Call(self, workers, future)


class Call:
    """A remote call. The worker keeps the result until `release` or the end of the build."""

    def __init__(self, scheduler: Scheduler, workers: Collection[str], future: Any) -> None:
        async def fetch() -> Any:
            return await future

        self._scheduler, self._workers, self._future = scheduler, workers, future
        # Dask's own wait would never end if the only workers allowed have gone.
        self._outcome = asyncio.run_coroutine_threadsafe(
            fetch(), scheduler.client.loop.asyncio_loop
        )

    def is_over(self) -> bool:
        return self._outcome.done() or not self._scheduler.has_any_of(self._workers)

    def wait(self) -> None:
        while not self.is_over():
            self._scheduler.check()
            futures.wait([self._outcome], POLL_SECONDS)
        self._scheduler.check()

    def result(self) -> Any:
        self.wait()
        try:
            return self._outcome.result(timeout=0)
        except (KilledWorker, futures.CancelledError, asyncio.CancelledError, TimeoutError):
            raise WorkerGone from None

    def release(self) -> None:
        self._outcome.cancel()
        self._future.release()

    def take(self) -> Any:
        try:
            return self.result()
        finally:
            self.release()
