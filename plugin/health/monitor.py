"""Decides from XIDs, checkups and probes when a GPU is faulty, and when it has recovered.

A checkup is the NVML query that asks what a GPU needs. A probe is a checkup of a GPU that is
suspect or faulty.
"""

import logging
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from plugin.health.faults import FATAL_ERRORS, SCAN_SECONDS, Faults
from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.host.sysfs import Sysfs
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import GpuSnapshot
from plugin.model.errors import Unavailable
from plugin.model.xids import RECOVERY, Action, Checkup, classify
from plugin.runtime import metrics
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Clock, Deadline

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 3600
_INCONCLUSIVE = ("timeout", "driver", "worker", "aborted")


class _ProbeState:
    """When one GPU is next probed, and why.

    Each GPU has its own thread, since even a read of sysfs waits while it is being reset.
    """

    def __init__(
        self, examine: Callable[["_ProbeState"], float | None], interval: float, clock: Clock
    ) -> None:
        self._clock = clock
        self.complaints: dict[str, Deadline] = {}
        """The driver's messages, each with the time until which a repeat is ignored."""
        self.is_suspect = False
        self.xid: int | None = None
        """The XID for which it is suspect, if that is why."""
        # Each probe opens the GPU, and may get in the way of the very reset that it looks for.
        self.backoff = Backoff(interval, interval * 15)
        self.next_probe = Deadline(0, clock)
        self.cooldown = Deadline(0, clock)
        """Not even a new fault cuts this short, or a storm would keep the GPU open."""
        self.loop = Loop("health", partial(examine, self))

    def probe_soon(self) -> None:
        self.backoff.reset()
        self.next_probe = Deadline(0, self._clock)
        self.loop.wake()


class HealthMonitor:
    """Takes reports from the kernel's log and NVML, and probes suspect and faulty GPUs."""

    def __init__(
        self,
        *,
        inventory: Inventory,
        faults: Faults,
        sysfs: Sysfs,
        nvml: Nvml,
        on_no_answer: Callable[[str, NvmlError], None],
        overrides: Mapping[int, Action],
        interval: float,
        clock: Clock,
    ) -> None:
        self._inventory = inventory
        self._faults = faults
        self._sysfs = sysfs
        self._nvml = nvml
        self._on_no_answer = on_no_answer
        self._overrides = overrides
        self._interval = interval
        self._clock = clock
        self._lock = threading.Lock()
        self._states: dict[str, _ProbeState] = {}

    def maintain(self) -> None:
        """Have each GPU's thread check that it is on the bus, and probe it if that is due."""
        for address in self._inventory.snapshot.gpus:
            self._state(address).loop.wake()

    def report_xid(
        self, address: str, xid: int, source: str, *, old: bool = False, recovery: int = 0
    ) -> None:
        """An `old` XID may have been dealt with since. `recovery` is what its text asks for."""
        if (gpu := self._monitored(address)) is None:
            return
        action = classify(xid, self._overrides)
        metrics.xids.labels(address, str(xid), action, source).inc()
        log.debug("%s logged XID %d, for which the action is %s", gpu, xid, action)
        if action == Action.PROBE:
            if needs := RECOVERY.get(recovery):
                self.mark_unhealthy(gpu, xid, needs, clears_on_probe=True)
            self._suspect(address, xid)
        elif action in (Action.RESET, Action.REBOOT):
            self.mark_unhealthy(gpu, xid, action, clears_on_probe=old)

    def report_complaint(self, address: str, message: str) -> None:
        """The driver has logged an error that is no XID. A probe decides what it means."""
        # Each of our own tries to open a GPU that does not start logs another.
        if (gpu := self._monitored(address)) is None or not gpu.has_current_facts:
            return
        # Some are harmless, and logged at each start of the GPU, and so at each probe.
        complaints = self._state(address).complaints
        kind = re.sub(r"0x\w+|\d", "", message)
        if kind not in complaints or complaints[kind].expired:
            complaints[kind] = Deadline(_REPEAT_SECONDS, self._clock)
            log.info("%s is to be probed, since the driver logged: %s", gpu, message)
            self._suspect(address, None)

    def check(self, address: str, checkup: Call) -> None:
        """Act on a routine checkup. Raises NvmlError if it has to be made again."""
        try:  # The scan that has started the checkup may be the first to find the GPU.
            self._inventory.catch_up(Deadline(SCAN_SECONDS, self._clock))
        except Unavailable as error:
            raise NvmlError(str(error), "aborted") from error
        gpu = self._inventory.snapshot.gpus.get(address)
        if gpu is None or gpu.fault:
            return  # A faulty GPU has its probes.
        try:
            needs = msgspec.convert(checkup.result(), Checkup).needs
        except NvmlError as error:
            if error.kind not in ("", *FATAL_ERRORS):
                raise
            needs = FATAL_ERRORS.get(error.kind)
        if needs and self._monitored(address) and self._faults.is_still_bound(gpu):
            self.mark_unhealthy(gpu, None, needs, clears_on_probe=True)

    def mark_unhealthy(
        self, gpu: GpuSnapshot, xid: int | None, action: Action, *, clears_on_probe: bool
    ) -> None:
        if self._faults.add(gpu, xid, action, clears_on_probe=clears_on_probe):
            self._state(gpu.address).probe_soon()

    def _monitored(self, address: str) -> GpuSnapshot | None:
        """None for a GPU on VFIO: any report about it is from when nvidia had it."""
        gpu = self._inventory.snapshot.gpus.get(address)
        return None if gpu is None or gpu.role.exclude or gpu.is_prebound else gpu

    def _suspect(self, address: str, xid: int | None) -> None:
        state = self._state(address)
        state.xid = xid or state.xid
        state.is_suspect = True
        state.probe_soon()

    def _state(self, address: str) -> _ProbeState:
        with self._lock:
            if address not in self._states:
                examine = partial(self._examine, address)
                self._states[address] = _ProbeState(examine, self._interval, self._clock)
                self._states[address].loop.start()
            return self._states[address]

    def _examine(self, address: str, state: _ProbeState) -> float | None:
        """One pass of a GPU's thread. Returns the seconds until the next."""
        snapshot = self._inventory.snapshot
        if (gpu := snapshot.gpus.get(address)) is None:
            return None
        fault = self._faults.of(gpu)
        if fault and gpu.is_prebound:  # NVML cannot probe it, and VFIO resets it.
            self._faults.replace(gpu, fault, None)
        if not gpu.is_on_nvidia or gpu.role.exclude:
            return None
        if self._sysfs.is_unreachable(address):
            if fault:  # Only a reset brings it back, and this may be one.
                self._faults.replace(gpu, fault, fault.confirmed(fault.action))
            else:
                self.mark_unhealthy(gpu, None, Action.REBOOT, clears_on_probe=True)
            return None
        if not (fault or state.is_suspect) or not snapshot.driver or self._nvml.is_stuck(address):
            return None
        if pause := max(state.next_probe.remaining, state.cooldown.remaining):
            return pause

        xid, state.xid = state.xid, None
        state.is_suspect = False
        state.next_probe = Deadline(state.backoff.next(), self._clock)
        started = self._clock()
        if not self._probe(gpu, xid, snapshot.driver.nvml_library) and xid is not None:
            state.xid = state.xid or xid
            state.is_suspect = True
        state.cooldown = Deadline(max(self._interval / 2, self._clock() - started), self._clock)
        return 0

    def _probe(self, gpu: GpuSnapshot, xid: int | None, library: str) -> bool:
        """Ask the driver what the GPU needs. Returns whether that told us anything."""
        fault = self._faults.of(gpu)
        checkup = None
        try:
            answer = self._nvml.call(library, "checkup", gpu.address, None)
            checkup = msgspec.convert(answer, Checkup)
        except NvmlError as error:
            log.info("%s failed a probe: %s", gpu, error)
            self._state(gpu.address).complaints = {}
            needs = FATAL_ERRORS.get(error.kind)
            if error.kind == "timeout" or (error.kind == "missing" and xid is None):
                self._on_no_answer(gpu.address, error)
            if error.kind in _INCONCLUSIVE:
                return False
        else:
            needs = checkup.needs
        if not self._faults.is_still_bound(gpu):
            return False
        if fault is None:
            if needs or (checkup is None and xid is not None):
                self.mark_unhealthy(gpu, xid, needs or Action.RESET, clears_on_probe=True)
        elif needs:
            self._faults.replace(gpu, fault, fault.confirmed(needs))
        elif checkup:
            self._faults.note_passed_probe(gpu, fault, checkup)
        return True
