"""Stops running actions on Ctrl-C and SIGTERM, where SCons would wait for them."""

import os
import signal
import threading

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_stops: list[threading.Event] = []


def stop_on_signals(stop: threading.Event) -> None:
    """Set `stop` on a signal. The wake-up descriptor is used since SCons replaces handlers."""
    _stops.append(stop)
    if len(_stops) > 1:  # a process has only one such descriptor
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def listen() -> None:
        while os.read(reader, 1)[0] not in STOP_SIGNALS:
            pass
        for each in _stops:
            each.set()

    threading.Thread(target=listen, daemon=True).start()
