"""Turns the signals that stop a program into an event."""

import os
import signal
import threading

from plugin.runtime.threads import spawn


def stop_signal(*, on_hangup: bool = True) -> threading.Event:
    """An event that is set by any of the signals which stop a Go program.

    It is not set by a handler. That runs only when the main thread wakes, and may interrupt it
    while it holds the event's own lock.
    """
    stopping = threading.Event()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    def listen() -> None:
        while not stopping.is_set():
            [number] = os.read(reader, 1)
            # To a device plugin SIGHUP means reload, and we follow our files anyway.
            if number != signal.SIGHUP or on_hangup:
                stopping.set()

    spawn("signals", listen)
    return stopping
