"""Keeps an NVML worker listening for faults on each GPU that is in use."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from plugin.health.faults import FATAL_ERRORS
from plugin.health.monitor import HealthMonitor
from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.runtime.threads import Loop, spawn
from plugin.runtime.timing import Backoff, Clock, Deadline

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.3  # So that the start of a worker does not compete with the claim's own answer.


class Watchers:
    """Listens for NVML's events on each GPU that a container has open anyway."""

    def __init__(
        self,
        nvml: Nvml,
        health: HealthMonitor,
        snapshot: Callable[[], Snapshot],
        in_use: Callable[[GpuSnapshot], bool],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._nvml = nvml
        self._health = health
        self._snapshot = snapshot
        self._in_use = in_use
        self._lock = threading.Lock()
        self._calls: dict[str, Call] = {}
        self._backoff: dict[str, Backoff] = {}
        """It has an entry for each GPU that is to be watched."""
        self._loop = Loop("watchers", self._start_due)
        self._due: dict[str, Deadline] = {}

        self._is_started = False

    def start(self) -> None:
        self._is_started = True
        self._loop.start()

    def maintain(self) -> None:
        """Take over the workers of the GPUs that are in use, and close the others at once."""
        if not self._is_started:
            return
        with self._lock:
            snapshot = self._snapshot()
            wanted = {gpu.address for gpu in snapshot.gpus.values() if self._is_wanted(gpu)}
            if snapshot.driver is None:
                wanted = set()
            for address in self._backoff.keys() - wanted:
                del self._backoff[address]
                self._due.pop(address, None)
                if call := self._calls.pop(address, None):
                    call.abort()
            for address in wanted - self._backoff.keys():
                self._backoff[address] = Backoff(1, 600)
                self._reserve(address, snapshot)
                self._schedule(address, _FIRST_PAUSE)

    def _is_wanted(self, gpu: GpuSnapshot) -> bool:
        # A faulty GPU has nothing more to tell, and holding it would block its reset.
        return gpu.availability.is_healthy and gpu.is_on_nvidia and self._in_use(gpu)

    def _reserve(self, address: str, snapshot: Snapshot) -> None:
        library = snapshot.require_driver().nvml_library
        [self._calls[address]] = self._nvml.start(library, "watch", [address])

    def _schedule(self, address: str, pause: float) -> None:
        self._due[address] = Deadline(pause, self._clock)
        self._loop.wake()

    def _start_due(self) -> float | None:
        with self._lock:
            snapshot = self._snapshot()
            for address in [address for address, end in self._due.items() if end.expired]:
                del self._due[address]
                if address not in snapshot.gpus or snapshot.driver is None:
                    continue  # `maintain` is about to drop it.
                if address not in self._calls:
                    self._reserve(address, snapshot)
                spawn("watch", partial(self._listen, snapshot.gpus[address], self._calls[address]))
            return min((end.remaining for end in self._due.values()), default=None)

    def _listen(self, gpu: GpuSnapshot, call: Call) -> None:
        failed = False
        try:
            for xid in call.results():
                self._health.report_xid(gpu.address, xid, "nvml")
        except NvmlError as error:
            failed = True
            log.info("%s has no NVML events for now: %s", gpu, error)
            if action := FATAL_ERRORS.get(error.kind):
                self._health.mark_unhealthy(gpu, None, action, clears_on_probe=True)
        with self._lock:
            if self._calls.get(gpu.address) is call:  # Its worker has failed, or been replaced.
                del self._calls[gpu.address]
                backoff = self._backoff[gpu.address]
                self._schedule(gpu.address, backoff.next() if failed else _FIRST_PAUSE)
