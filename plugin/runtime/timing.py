"""Deadlines, back-off and retries."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from plugin.model.errors import PluginError

T = TypeVar("T")


Clock = Callable[[], float]
"""Gives seconds that never go back. Tests pass one that they move themselves."""

_FAIR_TRY_SECONDS = 1.0
"""An attempt that had less time than this, and ran out of it, says nothing about the cause."""


def monotonic() -> float:
    return time.monotonic()


class Deadline:
    """A moment by which something must be over."""

    def __init__(self, seconds: float, clock: Clock = monotonic) -> None:
        self._clock = clock
        self._end = clock() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - self._clock())

    @property
    def expired(self) -> bool:
        return self.remaining == 0

    @property
    def is_near(self) -> bool:
        """Whether too little time is left for a fair try at anything."""
        return self.remaining < _FAIR_TRY_SECONDS

    def share(self, fraction: float) -> "Deadline":
        """An earlier deadline, which leaves time for what must follow."""
        return Deadline(self.remaining * fraction, self._clock)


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
    """Repeat an attempt for as long as its error says is worthwhile.

    Running out of time never hides a cause. An attempt is not begun with less than half the time
    that the last one took. One that uses up its time is reported after the first error, or not at
    all if it had next to none.
    """
    budget = deadline.remaining
    backoff = Backoff(0.02, longest)
    errors: list[PluginError] = []
    while True:
        had, was_near = deadline.remaining, deadline.is_near
        try:
            return attempt()
        except PluginError as error:
            took, pause = had - deadline.remaining, backoff.next()
            reserve = max(budget * (1 - error.retry_share), took / 2)
            if deadline.remaining - pause > reserve:
                errors = [*errors[:1], error]  # The first and the latest.
                time.sleep(pause)
                continue
            ran_out_of_time = took >= had / 2
            if errors and ran_out_of_time and was_near:
                raise errors[-1] from error
            if errors and ran_out_of_time and str(errors[0]) != str(error):
                error.args = (f"{errors[0]}; then, on a retry: {error}",)
            raise


def timestamp() -> str:
    """Now, as the Kubernetes API writes a time."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
