"""Sends the daemon's NVML calls to each GPU's worker, and ends a worker once it is not needed."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from plugin.host.nvml.connection import ABORTED, Json, NvmlError, Worker, unpack
from plugin.host.nvml.launcher import Launcher
from plugin.runtime.timing import Deadline

__all__ = ["Call", "Nvml", "NvmlError"]

T = TypeVar("T")


class _Stopwatch:
    """Times a request, leaving out what it may have spent behind our opens of other GPUs.

    The driver starts GPUs one at a time. So the watch starts again when another GPU's open ends,
    but once only for each, or a busy node would hide a hang for ever.
    """

    def __init__(self, opens_ended: Mapping[str, float]) -> None:
        self._opens_ended = opens_ended
        self._passed: set[str] = set()
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        ahead = {a: end for a, end in dict(self._opens_ended).items() if end > self._started}
        self._started = max([self._started, *(ahead[a] for a in ahead.keys() - self._passed)])
        self._passed |= ahead.keys()
        return time.monotonic() - self._started

    def wait(self, poll: Callable[[float], T], deadline: Deadline | None, timeout: float) -> T:
        """Poll for a true result until the deadline or, with none, for `timeout` on this watch."""
        while True:
            left = deadline.remaining if deadline else max(0, timeout - self.seconds)
            if (result := poll(left)) or not left:
                return result


class Call:
    """One NVML call on one GPU. The GPU's worker is kept until the call is over."""

    def __init__(
        self, nvml: "Nvml", library: str, name: str, address: str, arguments: Json
    ) -> None:
        self.library = library
        self.name = name
        self.address = address
        self.arguments = arguments
        self.aborted = False
        self.seconds = 0.0
        """How long the call took, including the GPU's open if it needed one."""
        self.events: SimpleQueue[Json] = SimpleQueue()
        self._nvml = nvml

    def result(self, deadline: Deadline | None = None) -> Any:
        """Return the answer, or raise NvmlError.

        With no deadline, the client's timeout applies, less the time spent behind other GPUs'
        opens.
        """
        try:
            return self._nvml.perform(self, deadline)
        finally:
            self._nvml.finish(self)

    def results(self) -> Iterator[Any]:
        """The events of a `watch`, until we end it or its worker. Raises NvmlError."""
        try:
            self._nvml.perform(self, None)
            while True:
                yield unpack(self.events.get())
        except NvmlError as error:
            if error.kind != "aborted":
                raise
        finally:
            self._nvml.finish(self)

    def abort(self) -> None:
        self.aborted = True
        self.events.put(ABORTED)
        self._nvml.finish(self)


class Nvml:
    """The daemon's NVML client, which starts, shares and ends the worker processes."""

    def __init__(
        self, proc: str = "/proc", timeout: float = 20, persistenced: Callable[[], str] = str
    ) -> None:
        """`persistenced` gives the folder in which that daemon has its socket, if it runs."""
        self._proc = proc
        self._timeout = timeout
        self._persistenced = persistenced
        self._launcher = Launcher()
        self._lock = threading.RLock()
        self._calls: set[Call] = set()
        self._holds: Counter[str] = Counter()
        """How many calls and holds each GPU has. It lists all that have ever had one."""
        self._workers: dict[str, Worker] = {}
        """The worker that takes each GPU's calls."""
        self._running: list[Worker] = []
        """Every live worker, including those that were closed and have not exited yet."""
        self._shared: Worker | None = None
        self._kept_closed: set[str] = set()
        self._opens_ended: dict[str, float] = {}
        self.why_shared = ""
        """Why GPUs share a worker; empty if each has its own."""

    @contextmanager
    def hold(self, addresses: Iterable[str]) -> Iterator[None]:
        """Keep these GPUs' workers between calls, so that each GPU is opened at most once."""
        held = list(addresses)
        with self._lock:
            self._holds.update(held)
        try:
            yield
        finally:
            for address in held:
                self._release(address)

    def start(
        self, library: str, call: str, addresses: Sequence[str], **arguments: object
    ) -> list[Call]:
        """Create a call for each GPU. The caller must ask each for its result, or abort it."""
        calls = [Call(self, library, call, address, arguments) for address in addresses]
        with self._lock:
            self._calls.update(calls)
            self._holds.update(addresses)
        return calls

    def call(
        self, library: str, call: str, address: str, deadline: Deadline | None, **arguments: object
    ) -> Any:
        return self.start(library, call, [address], **arguments)[0].result(deadline)

    def outdate(self, address: str) -> None:
        """Give the GPU's next call a new worker, since NVML caches replaced MIG devices."""
        if worker := self._workers.get(address) or self._shared:
            worker.is_outdated = worker.is_open

    def is_stuck(self, address: str) -> bool:
        """Whether a worker of this GPU was told to end and has not. A new one would hang too."""
        return any(worker.is_closed for worker in self._covering(address))

    def close_gpu(self, address: str, deadline: Deadline) -> None:
        """End every call on a GPU, and wait until none of our processes has it open."""
        with self._lock:
            for call in [call for call in self._calls if call.address == address]:
                call.abort()
            for worker in self._covering(address):
                worker.close()
        self.await_stragglers(address, deadline)

    let_go = close_gpu  # The released name.

    @contextmanager
    def kept_closed(self, address: str, deadline: Deadline) -> Iterator[None]:
        """Close a GPU, and until the block ends start no worker that would open it."""
        self._kept_closed.add(address)
        try:
            self.close_gpu(address, deadline)
            yield
        finally:
            self._kept_closed.remove(address)

    def await_stragglers(self, address: str, deadline: Deadline | None) -> None:
        """Wait for the GPU's closed workers to exit. Until then, their calls may take effect."""
        watch = _Stopwatch(self._opens_ended)  # A close queues behind opens too.
        for worker in self._covering(address):
            if worker.is_closed and not watch.wait(worker.gone.wait, deadline, self._timeout):
                message = f"an earlier NVML call on {address} has not returned; we keep trying"
                raise NvmlError(message, "timeout")

    def perform(self, call: Call, deadline: Deadline | None) -> Any:
        """Run a `Call`. A worker that is closed while the call waits for its turn is replaced."""
        shared = False
        while True:
            worker = self._worker_for(call, deadline, shared=shared)
            if not worker.turn.acquire(timeout=deadline.remaining if deadline else -1):
                raise NvmlError("NVML has not answered an earlier call yet", "timeout")
            try:
                if not _fits(worker, call):
                    worker.close()
                elif self._open(worker, call, deadline):
                    return self._make_call(worker, call, deadline)
                else:
                    shared = True
            finally:
                worker.turn.release()

    def finish(self, call: Call) -> None:
        """Release the hold that a `Call` has on its worker. Safe to repeat."""
        with self._lock:
            if call in self._calls:
                self._calls.remove(call)
                self._release(call.address)

    def _release(self, address: str) -> None:
        with self._lock:
            self._holds[address] -= 1
            if not self._holds[address]:
                worker = self._workers.pop(address, None)
                if worker and worker not in self._workers.values():
                    worker.close()

    def _covering(self, address: str) -> list[Worker]:
        with self._lock:
            self._running = [worker for worker in self._running if not worker.gone.is_set()]
            return [worker for worker in self._running if worker.covers(address)]

    def _worker_for(self, call: Call, deadline: Deadline | None, *, shared: bool) -> Worker:
        self.await_stragglers(call.address, deadline)
        with self._lock:
            if call.aborted or call.address in self._kept_closed or (shared and self._kept_closed):
                raise NvmlError(ABORTED["error"], ABORTED["kind"])
            worker = self._workers.get(call.address)
            if shared and (worker is None or worker.is_closed):
                if self._shared is None or self._shared.is_closed:
                    self._shared = self._launch(call.library, None)
                worker = self._shared
            elif worker is None or worker.is_closed:
                worker = self._launch(call.library, call.address)
            self._workers[call.address] = worker
            return worker

    def _launch(self, library: str, address: str | None) -> Worker:
        try:
            worker = Worker(self._launcher.launch(), library, address)
        except OSError as error:
            raise NvmlError(f"cannot start an NVML worker: {error}", "worker") from error
        self._running.append(worker)
        return worker

    def _open(self, worker: Worker, call: Call, deadline: Deadline | None) -> bool:
        """Initialise NVML in the worker. False if the worker cannot be confined to its GPU."""
        if worker.is_open:
            return True
        try:
            if worker.address and not self._confine(worker, call, deadline):
                return False
            # A shared worker starts every GPU, one after another.
            gpus = 1 if worker.address else len(self._holds)
            try:
                self._ask(worker, call, "open", {"library": call.library}, deadline, gpus)
            finally:
                self._opens_ended[call.address] = time.monotonic()
        except NvmlError:
            worker.close()
            raise
        worker.is_open = True
        return True

    def _confine(self, worker: Worker, call: Call, deadline: Deadline | None) -> bool:
        arguments = {"proc": self._proc, "persistenced": self._persistenced()}
        try:
            self._ask(worker, call, "confine", arguments, deadline)
        except NvmlError as error:
            if error.kind == "unconfined":
                self.why_shared = str(error)
                worker.close()
                return False
            if error.kind == "ended":
                why = self._launcher.failure() or "it exited at once"
                raise NvmlError(f"cannot start an NVML worker: {why}", "worker") from error
            raise
        self.why_shared = ""
        call.seconds = 0.0  # So far it has waited for Python's start, not for the GPU.
        return True

    def _make_call(self, worker: Worker, call: Call, deadline: Deadline | None) -> Any:
        if call.name == "watch":
            worker.subscribe(call.address, call.events)
        try:
            return self._ask(worker, call, call.name, call.arguments, deadline)
        except NvmlError as error:
            # NVML lists GPUs only as it starts, so the retry needs another worker.
            if error.kind == "missing" and worker.address:
                worker.close()
            elif error.kind == "missing":
                self._shared = None  # It goes on for the GPUs that it does list.
            raise

    def _ask(
        self,
        worker: Worker,
        call: Call,
        name: str,
        arguments: Json,
        deadline: Deadline | None,
        gpus: int = 1,
    ) -> Any:
        watch = _Stopwatch(self._opens_ended)
        allowed = deadline.remaining if deadline else self._timeout * gpus
        if not allowed:
            raise NvmlError("NVML was not asked, for lack of time; try again", "timeout")
        worker.send(name, call.address, arguments)
        answer = watch.wait(worker.receive, deadline, allowed)
        call.seconds += watch.seconds
        if answer:
            return unpack(answer)
        worker.close()
        raise NvmlError(f"NVML did not answer within {allowed:.0f} s", "timeout")


def _fits(worker: Worker, call: Call) -> bool:
    # A change of MIG mode waits for every other client of the GPU, and a listener may count as one.
    in_the_way = call.name == "set_mig_mode" and worker.has_watched
    is_current = worker.library == call.library and not worker.is_outdated
    return is_current and not worker.is_closed and not in_the_way
