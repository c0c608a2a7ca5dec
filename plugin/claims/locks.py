"""Locks by name, taken with a deadline."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from plugin.model.errors import Busy
from plugin.runtime.timing import Deadline


class Locks:
    """A family of locks, such as one for each GPU. `kind` names it in errors."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._changed = threading.Condition()
        self._held: set[str] = set()

    @contextmanager
    def hold(self, names: Iterable[str], deadline: Deadline) -> Iterator[None]:
        """Take all or none, so that waiting for a slow GPU never keeps a free one from others."""
        wanted = set(names)
        with self._changed:
            if not self._changed.wait_for(lambda: not wanted & self._held, deadline.remaining):
                busy = ", ".join(sorted(wanted & self._held))
                raise Busy(f"another call is still at work on {self._kind} {busy}; try again")
            self._held |= wanted
        try:
            yield
        finally:
            with self._changed:
                self._held -= wanted
                self._changed.notify_all()
