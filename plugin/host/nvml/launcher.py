"""Keeps the fork server running, and asks it for NVML workers."""

import logging
import socket
import subprocess
import sys
import threading

from plugin.runtime.threads import spawn

log = logging.getLogger(__name__)

_COMMAND = ("-P", "-m", "plugin.host.nvml.worker")


class _Parent:
    """A running fork server, with a thread that logs its stderr and reaps it."""

    def __init__(self) -> None:
        """Start the process. Raises OSError."""
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        self.last_error = ""
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *_COMMAND],
                stdin=theirs.fileno(),
                stderr=subprocess.PIPE,
                process_group=0,  # A Ctrl-C must leave it to the calls that are finishing.
            )
        self.reaper = spawn("nvml-parent", self._follow)

    def _follow(self) -> None:
        assert self._process.stderr
        with self._process.stderr as errors:
            for line in errors:
                self.last_error = line.decode(errors="replace").strip()
                log.warning("an NVML worker says: %s", self.last_error)
        status = self._process.wait()
        self.last_error = self.last_error or f"exit status {status}"


class Launcher:
    """Starts NVML workers through the fork server, which it restarts if that has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parent: _Parent | None = None

    def launch(self) -> socket.socket:
        """Ask for a new worker, and return its socket without waiting. Raises OSError."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if not (self._parent and self._send(self._parent, theirs)):
                self._parent = _Parent()
                self._send(self._parent, theirs)  # If it has died already, `failure` says why.
        return ours

    def failure(self) -> str:
        """Return why the fork server has exited, or an empty string if it is running."""
        if (parent := self._parent) is None:
            return ""
        parent.reaper.join(1)
        return "" if parent.reaper.is_alive() else parent.last_error

    @staticmethod
    def _send(parent: _Parent, channel: socket.socket) -> bool:
        try:
            socket.send_fds(parent.control, [b"w"], [channel.fileno()])
        except ConnectionError:
            parent.control.close()
            return False
        return True
