"""Starts NVML calls in worker processes, and gives up on those that do not return."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from plugin.model.errors import Busy, PluginError
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Deadline

_EXIT_SECONDS = 1.0


class NvmlError(PluginError):
    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        """`driver` if no GPU would answer; otherwise `lost`, `busy` or `reset`, if NVML says so."""


class Call:
    """One call in flight."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.aborted = False
        self.ended = threading.Event()
        """Set once its process is gone, and so has the GPU open no longer."""

    def result(self, deadline: Deadline) -> Any:
        """The answer, or NvmlError. Either way the process is told to go."""
        seconds = deadline.remaining
        try:
            self._channel.settimeout(max(seconds, 0.001))
            with self._channel.makefile("rb") as stream:
                answer = json.loads(stream.readline())
        except TimeoutError:
            raise NvmlError(f"NVML did not answer within {seconds:.0f} s") from None
        except (OSError, ValueError):
            raise NvmlError("the NVML worker ended without an answer") from None
        finally:
            self.abort()
            spawn("nvml-exit", self._await_exit)
        self.ended.wait(min(_EXIT_SECONDS, deadline.remaining))
        return _unpack(answer)

    def results(self) -> Iterator[Any]:
        """The answers of a call that goes on until it is aborted. Raises NvmlError."""
        try:
            with self._channel.makefile("rb") as stream:
                yield from (_unpack(json.loads(line)) for line in stream)
        except (OSError, ValueError):
            pass
        finally:
            aborted = self.aborted
            self.abort()
            spawn("nvml-exit", self._await_exit)
        if not aborted:
            raise NvmlError("the NVML worker ended without an answer")

    def abort(self) -> None:
        self.aborted = True
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def _await_exit(self) -> None:
        with self._channel, suppress(OSError):
            self._channel.settimeout(None)  # A process stuck in the kernel cannot be hurried.
            while self._channel.recv(4096):
                pass
        self.ended.set()


def _unpack(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise NvmlError(answer["error"], answer.get("kind", ""))
    return answer["result"]


class Nvml:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[str, list[Call]] = {}

    def start(
        self, library: str, call: str, addresses: Sequence[str], **arguments: object
    ) -> list[Call]:
        """Start a call on each GPU. The caller must ask each for its result."""
        pairs = [socket.socketpair() for _ in addresses]
        descriptors = [theirs.fileno() for _, theirs in pairs]
        for address, (ours, _) in zip(addresses, pairs, strict=True):
            request = {"call": call, "address": address, "arguments": arguments}
            ours.sendall(json.dumps(request).encode() + b"\n")
        worker = [sys.executable, "-P", "-m", "plugin.host.nvml.worker", library]
        with suppress(OSError):  # Each call then reports a worker that ended without an answer.
            process = subprocess.Popen(
                [*worker, *map(str, descriptors)], stdin=subprocess.DEVNULL, pass_fds=descriptors
            )
            spawn("nvml-worker", process.wait)
        calls = []
        with self._lock:
            for address, (ours, theirs) in zip(addresses, pairs, strict=True):
                theirs.close()
                calls.append(Call(ours))
                self._calls[address] = [*self._running(address), calls[-1]]
        return calls

    def call(
        self, library: str, call: str, address: str, deadline: Deadline, **arguments: object
    ) -> Any:
        return self.start(library, call, [address], **arguments)[0].result(deadline)

    def is_stuck(self, address: str) -> bool:
        """Whether a call that was told to end has not. Another beside it would only pile up."""
        return any(call.aborted for call in self._running(address))

    def let_go(self, address: str, deadline: Deadline) -> None:
        """End every call on a GPU, and wait until none of our processes has it open."""
        for call in self._running(address):
            call.abort()
        self.await_stragglers(address, deadline)

    def await_stragglers(self, address: str, deadline: Deadline) -> None:
        """A call that was given up on may yet take effect, until its process is gone."""
        for call in self._running(address):
            if call.aborted and not call.ended.wait(deadline.remaining):
                raise Busy(f"an NVML call on {address} is stuck in the kernel; reset the GPU")

    def _running(self, address: str) -> list[Call]:
        return [call for call in self._calls.get(address, []) if not call.ended.is_set()]
