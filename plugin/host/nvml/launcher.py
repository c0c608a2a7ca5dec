"""Keeps the workers' parent running, and asks it for workers."""

import logging
import socket
import subprocess
import sys
import threading

from plugin.runtime.threads import spawn

log = logging.getLogger(__name__)

_COMMAND = ("-P", "-m", "plugin.host.nvml.worker")


class _Parent:
    def __init__(self) -> None:
        """Raises OSError."""
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        self.last_words = ""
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
                self.last_words = line.decode(errors="replace").strip()
                log.warning("an NVML worker says: %s", self.last_words)
        status = self._process.wait()
        self.last_words = self.last_words or f"exit status {status}"


class Launcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parent: _Parent | None = None

    def launch(self) -> socket.socket:
        """The socket to a new worker. It is not waited for. Raises OSError."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if not (self._parent and self._send(self._parent, theirs)):
                self._parent = _Parent()
                self._send(self._parent, theirs)  # If it has died already, `failure` says why.
        return ours

    def failure(self) -> str:
        """Why the parent has exited; empty if it runs. For when a worker has not answered."""
        if (parent := self._parent) is None:
            return ""
        parent.reaper.join(1)
        return "" if parent.reaper.is_alive() else parent.last_words

    @staticmethod
    def _send(parent: _Parent, channel: socket.socket) -> bool:
        try:
            socket.send_fds(parent.control, [b"w"], [channel.fileno()])
        except ConnectionError:
            parent.control.close()
            return False
        return True
