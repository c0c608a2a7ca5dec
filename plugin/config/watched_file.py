"""A configuration file that may change, break, vanish or stall while the daemon runs."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from plugin.config.document import MAX_BYTES
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem
from plugin.runtime.threads import Loop, spawn
from plugin.runtime.watchdog import Watchdog

T = TypeVar("T")

_FIRST_READ_SECONDS = 5.0


@dataclass(frozen=True)
class Content(Generic[T]):
    """What is known of a file."""

    value: T | None
    """Its last good meaning; None if it has never had one."""
    problem: Problem | None = None
    """What is wrong with it now."""


class WatchedFile(Generic[T]):
    """Reads a file in a thread of its own, so that a stalled mount holds up nothing else."""

    def __init__(
        self,
        path: Path,
        parse: Callable[[bytes, str], T],
        watchdog: Watchdog,
        on_change: Callable[[], None],
    ) -> None:
        self.path = path
        self._parse = parse
        self._watchdog = watchdog
        self._on_change = on_change
        self._data: bytes | None = None
        self._was_read = threading.Event()
        self._loop = Loop("config", self._reload)
        self.content: Content[T] = Content(None, self._unreadable("it does not answer"))

    def start(self) -> None:
        """Returns after the first read, or when that seems to have stalled."""
        self._loop.start()
        if not self._was_read.wait(_FIRST_READ_SECONDS):
            self._on_change()

    def wake(self) -> None:
        """Have it read again."""
        self._loop.wake()

    def _reload(self) -> None:
        with self._watchdog.watch(f"reading {self.path}"):
            data = self._read()
        before = self.content
        if isinstance(data, OSError):
            self._data = None
            self.content = Content(before.value, self._unreadable(data.strerror))
        elif data != self._data:
            self._data = data
            try:
                self.content = Content(self._parse(data, str(self.path)))
            except PluginError as error:
                problem = Problem("ConfigInvalid", str(error), blocking=True)
                self.content = Content(before.value, problem)
        if self.content != before:
            self._on_change()
        self._was_read.set()

    def _read(self) -> bytes | OSError:
        """A read that blocks cannot be ended. It is abandoned if another file takes the path."""
        while True:
            inode = self._inode()
            result = self._begin_read()
            while True:
                try:
                    return result.get(timeout=1)
                except Empty:
                    if self._inode() != inode:
                        break

    def _begin_read(self) -> SimpleQueue[bytes | OSError]:
        result: SimpleQueue[bytes | OSError] = SimpleQueue()

        def read() -> None:
            try:
                with self.path.open("rb") as file:
                    result.put(file.read(MAX_BYTES + 1))
            except OSError as error:
                result.put(error)

        spawn("config-read", read)
        return result

    def _inode(self) -> tuple[int, int] | None:
        try:
            found = os.stat(self.path)
        except OSError:
            return None
        return found.st_dev, found.st_ino

    def _unreadable(self, cause: str | None) -> Problem:
        message = f"cannot read {self.path}: {cause}; put it back"
        return Problem("ConfigMissing", message, blocking=True)
