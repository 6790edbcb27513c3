"""A worker that starts while the kernels compile."""

import os
import threading
import time
from functools import partial

from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.worker_process import EarlyWorker


def test_it_warms_up_until_it_is_needed_and_survives_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_LOCKS", str(tmp_path / "locks"))
    device, first, last = device_for(arch_named("cpu")), tmp_path / "first", tmp_path / "last"
    long_work = [partial(time.sleep, 0.05)] * 10_000
    early = EarlyWorker(device, [], [partial(int, "x"), first.touch, *long_work, last.touch])
    deadline = time.monotonic() + 60
    while not first.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    started = early.take()
    with Supervisor(device, tmp_path / "verifier.so", 60, threading.Event(), started) as supervisor:
        assert supervisor.call(lambda bench: os.getpid()) == started.process.pid
    assert first.exists()
    assert not last.exists()
