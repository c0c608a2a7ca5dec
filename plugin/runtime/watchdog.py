"""Shows in the status any routine work that has stopped, such as a read from a stalled mount."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Clock, Deadline

STALL_SECONDS = 10.0


class Watchdog:
    """Makes the node not ready while any watched activity is overdue."""

    def __init__(self, status: Status, on_stall: Callable[[], None], clock: Clock) -> None:
        """`on_stall` is called at each check that finds anything overdue."""
        self._status = status
        self._on_stall = on_stall
        self._clock = clock
        self._lock = threading.Lock()
        self._running: dict[Deadline, str] = {}

    def start(self) -> None:
        Loop("watchdog", self.check).start()

    @contextmanager
    def watch(self, activity: str) -> Iterator[None]:
        """`activity` is the subject of a sentence, such as "reading /etc/gpu-dra.yaml"."""
        due = Deadline(STALL_SECONDS, self._clock)
        with self._lock:
            self._running[due] = activity
        try:
            yield
        finally:
            with self._lock:
                del self._running[due]
            if due.expired:
                self.check()

    def check(self) -> float:
        """Report what is overdue, and return the seconds until anything else can be."""
        with self._lock:
            advice = f"has taken over {STALL_SECONDS:.0f} s; check that mount or disk"
            problems = [
                Problem("Stalled", f"{activity} {advice}", blocking=True)
                for due, activity in self._running.items()
                if due.expired
            ]
            self._status.report("watchdog", *problems)
            to_come = [due.remaining for due in self._running if not due.expired]
        if problems:
            self._on_stall()
        return min(to_come, default=STALL_SECONDS)
