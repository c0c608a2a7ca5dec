"""Lets one daemon at a time own a node's state."""

import fcntl
import os
import socket
import threading
from pathlib import Path

from plugin.model.errors import PluginError
from plugin.runtime.status import Problem, Status

CONTROL_SOCKET = "ctl.sock"
_POLL_SECONDS = 0.1


def is_served(path: Path) -> bool:
    """Whether a live process listens on a Unix socket."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        try:
            client.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # Its queue is full.
    return True


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class InstanceLock:
    """The file lock that lets only one daemon use the data folder.

    It is held until the process ends, however it ends. No child inherits it.
    """

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "daemon.lock"
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise PluginError(
                f"cannot use {data_dir}: {error.strerror}; run as root, or set "
                "--kubelet-plugins-directory-path"
            ) from error

    def try_acquire(self) -> bool:
        return try_lock(self._descriptor)

    def acquire(self, status: Status, stopping: threading.Event) -> bool:
        """Wait for the lock, and for any rival plugin to stop. False if `stopping` comes first."""
        while problem := self._obstacle():
            status.report("instance", problem)
            if stopping.wait(_POLL_SECONDS):
                return False
        status.report("instance")
        return True

    def _obstacle(self) -> Problem | None:
        if not self.try_acquire():
            message = f"another gpu-dra holds {self._path}; waiting for it to exit"
            return Problem("AnotherInstance", message, blocking=True)
        if is_served(rival := self._path.with_name("dra.sock")):
            message = f"another plugin is serving on {rival}; stop it, and we will take over"
            return Problem("RivalPlugin", message, blocking=True)
        return None
