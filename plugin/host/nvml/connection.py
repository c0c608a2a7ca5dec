"""The daemon's connection to one NVML worker, and the errors that calls raise."""

import socket
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from plugin.model.errors import PluginError
from plugin.runtime.threads import spawn

Json = dict[str, Any]

ABORTED = {"error": "the NVML call was cut short; try again", "kind": "aborted"}


class NvmlError(PluginError):
    """An NVML call has failed.

    `kind` is empty, or one of these:

    - `lost`, `reset`, `busy`: NVML says so of the GPU.
    - `missing`: NVML, or the driver, does not list the GPU.
    - `timeout`: there was no answer in time, which says nothing of what the GPU needs.
    - `driver`: NVML does not initialise.
    - `worker`: no worker can be started.
    - `unconfined`: a worker cannot be kept to one GPU.
    - `ended`: the worker died.
    - `aborted`: we ended the call ourselves.
    """

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def unpack(message: Json) -> Any:
    if "error" in message:
        raise NvmlError(message["error"], message["kind"])
    return message["result"]


class Worker:
    """The daemon's handle on one worker process: it sends requests and queues the answers."""

    def __init__(self, channel: socket.socket, library: str, address: str | None) -> None:
        """With no `address`, the worker is shared, and has every GPU open."""
        self.library = library
        self.address = address
        self.turn = threading.Lock()
        """Held from a request until its answer."""
        self.is_open = False
        """Whether NVML is initialised."""
        self.is_outdated = False
        """Whether it is to be replaced before the next request."""
        self.has_watched = False
        self.is_closed = False
        self.gone = threading.Event()
        """Set once its process has ended, and so has the GPU open no longer."""
        self._channel = channel
        self._answers: SimpleQueue[Json] = SimpleQueue()
        self._events: dict[str, SimpleQueue[Json]] = {}
        self._lock = threading.Lock()
        spawn("nvml", self._read)

    def covers(self, address: str) -> bool:
        return self.address in (None, address)

    def send(self, call: str, address: str, arguments: Json) -> None:
        request = {"call": call, "address": address, "arguments": arguments}
        with suppress(OSError):  # The reader reports a worker that has ended.
            self._channel.sendall(msgspec.json.encode(request) + b"\n")

    def receive(self, seconds: float) -> Json | None:
        try:
            return self._answers.get(timeout=seconds)
        except Empty:
            return None

    def subscribe(self, address: str, events: SimpleQueue[Json]) -> None:
        """Put a GPU's events in the queue, followed by an error when the worker ends."""
        self._events[address] = events
        self.has_watched = True

    def close(self) -> None:
        """Hang up, so that the fork server kills the worker. One stuck in the kernel lingers."""
        self._end(ABORTED)

    def _end(self, message: Json) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)
        for queue in (self._answers, *list(self._events.values())):
            queue.put(message)

    def _read(self) -> None:
        with suppress(OSError, msgspec.DecodeError), self._channel.makefile("rb") as stream:
            for message in map(msgspec.json.decode, stream):
                queue = self._events[message["event"]] if "event" in message else self._answers
                queue.put(message)
        self._end({"error": "the NVML worker ended without an answer", "kind": "ended"})
        self._channel.close()
        self.gone.set()
