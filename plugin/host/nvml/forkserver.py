"""The parent process that forks NVML workers, so that Python starts only once.

It never loads NVML or opens a GPU itself.
"""

import gc
import json
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from plugin.host.nvml.libc import die_with_parent


class ForkServer:
    """Forks a worker for each socket that the daemon sends, and kills it when the daemon hangs up.

    The parent keeps its copy of the socket until it has reaped the worker. So the daemon reads the
    end of the stream only once the GPU is closed, however long the kernel takes over that.
    """

    def __init__(self, control: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._control = control
        self._serve = serve
        self._channels: dict[int, socket.socket] = {}
        """Each worker's socket, by its process id."""
        self._exits, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll = select.poll()

    def run(self) -> None:
        """Serve until the daemon closes the control socket, and then kill every worker."""
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._exits, select.POLLIN)
        gc.freeze()  # A collection in a worker would touch, and so copy, every page.
        while True:
            ready = {descriptor for descriptor, _ in self._poll.poll()}
            for pid, channel in self._channels.items():
                if channel.fileno() in ready:
                    self._poll.unregister(channel)
                    _kill(pid)
            if self._exits in ready:
                self._reap()
            if self._control.fileno() in ready and not self._accept():
                break
        for pid in self._channels:
            _kill(pid)

    def _accept(self) -> bool:
        message, descriptors, *_ = socket.recv_fds(self._control, 1, 1)
        for descriptor in descriptors:
            self._fork(socket.socket(fileno=descriptor))
        return bool(message)

    def _fork(self, channel: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            failure = {"error": f"cannot fork an NVML worker: {error.strerror}", "kind": "worker"}
            with channel, suppress(OSError):
                channel.sendall(json.dumps(failure).encode() + b"\n")
            return
        if pid == 0:
            self._become_worker(channel)
        with suppress(ProcessLookupError):
            os.setpgid(pid, pid)  # As the worker does too, since either of us may come first.
        self._channels[pid] = channel
        self._poll.register(channel, select.POLLRDHUP)

    def _become_worker(self, channel: socket.socket) -> NoReturn:
        try:
            os.setpgid(0, 0)
            die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (self._control, *self._channels.values()):
                other.close()
            self._serve(channel)
        finally:
            os._exit(0)  # Closes the GPU, and unlike nvmlShutdown takes no lock in the library.

    def _reap(self) -> None:
        os.read(self._exits, 4096)
        while self._channels and (pid := os.waitpid(-1, os.WNOHANG)[0]):
            _kill(pid)  # A worker that crashed may have left nvidia-smi running.
            with self._channels.pop(pid) as channel, suppress(KeyError):
                self._poll.unregister(channel)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
