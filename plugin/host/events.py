"""Waits for a sign that the host has changed. An event only prompts the caller to scan again."""

import logging
import os
import select
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyudev
from inotify_simple import INotify, flags

log = logging.getLogger(__name__)

_CHANGES = (
    flags.CREATE | flags.DELETE | flags.MOVED_TO | flags.MOVED_FROM | flags.CLOSE_WRITE
) | flags.DELETE_SELF
_DEBOUNCE_SECONDS = 0.02  # Events come in bursts.


class HostEvents:
    """Listens to PCI uevents, the mount table, and the folders that hold given paths.

    An unavailable source only delays a reaction, since the caller also scans periodically.
    """

    def __init__(self) -> None:
        self._poll = select.poll()
        self._uevents = self._listen_to_kernel()
        self._inotify = self._listen_to_files()
        self._watches: set[int] = set()
        with suppress(OSError):  # A driver container announces itself by a mount.
            self._poll.register(os.open("/proc/self/mountinfo", os.O_RDONLY), select.POLLPRI)

    def watch(self, paths: Iterable[str]) -> None:
        """Watch for these paths to appear, change or go, in place of those given before."""
        if self._inotify is None:
            return
        watches = set()
        for path in paths:
            folder = os.path.dirname(os.path.abspath(path))
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            with suppress(OSError):
                watches.add(self._inotify.add_watch(folder, _CHANGES))
        for stale in self._watches - watches:
            with suppress(OSError):
                self._inotify.rm_watch(stale)
        self._watches = watches

    def wait(self, seconds: float) -> None:
        if not self._poll.poll(seconds * 1000):
            return
        time.sleep(_DEBOUNCE_SECONDS)
        if self._inotify is not None:
            self._inotify.read(timeout=0)
        with suppress(OSError):  # An overflow lost events, which we would not have read anyway.
            while self._uevents is not None and self._uevents.poll(timeout=0) is not None:
                pass

    def _listen_to_kernel(self) -> Any:
        try:
            # The default source needs udevd, and is silent without it.
            monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
            for subsystem in ("pci", "module"):
                monitor.filter_by(subsystem)
            monitor.start()
        except (ImportError, OSError) as error:
            log.info("no udev events (%s); relying on --rescan-interval", error)
            return None
        self._poll.register(monitor, select.POLLIN)
        return monitor

    def _listen_to_files(self) -> Any:
        try:
            inotify = INotify()
        except OSError as error:
            log.info("no inotify (%s); relying on --rescan-interval", error)
            return None
        self._poll.register(inotify, select.POLLIN)
        return inotify
