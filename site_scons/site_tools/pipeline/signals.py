"""Lets actions hear Ctrl-C and SIGTERM. SCons only stops starting new ones, and waits."""

import os
import signal
import threading

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def stop_on_signals(stop: threading.Event) -> None:
    """Through the wake-up descriptor, since SCons installs its own handlers later."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def listen() -> None:
        while os.read(reader, 1)[0] not in _STOPPING:
            pass
        stop.set()

    threading.Thread(target=listen, daemon=True).start()
