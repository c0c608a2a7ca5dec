"""Deadlines, back-off and retries."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from plugin.model.errors import PluginError

T = TypeVar("T")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.remaining == 0

    def share(self, fraction: float) -> "Deadline":
        """An earlier deadline, which leaves time for what must follow."""
        return Deadline(self.remaining * fraction)


class Backoff:
    """Pauses that double, with jitter so that a fleet of nodes does not retry in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        pause, self._next = self._next, min(self._next * 2, self._longest)
        return pause * random.uniform(0.5, 1.0)

    def reset(self) -> None:
        self._next = self._first


def retry(attempt: Callable[[], T], deadline: Deadline, longest: float = 1.0) -> T:
    """Repeat an attempt for as long as its error says is worthwhile, then raise that error."""
    budget = deadline.remaining
    backoff = Backoff(0.02, longest)
    while True:
        try:
            return attempt()
        except PluginError as error:
            pause = backoff.next()
            if deadline.remaining - pause <= budget * (1 - error.patience):
                raise
            time.sleep(pause)


def timestamp() -> str:
    """Now, as the Kubernetes API writes a time."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
