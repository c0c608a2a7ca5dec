"""Turns faults into verdicts, and lifts a verdict once its GPU has recovered."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

import msgspec
from msgspec.structs import replace

from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.host.sysfs import Sysfs
from plugin.inventory.inventory import Inventory
from plugin.inventory.ledger import GpuRecord, Ledger
from plugin.inventory.snapshot import Gpu
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.xids import RECOVERY, Action, Checkup, Verdict, classify
from plugin.runtime import metrics
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Deadline, timestamp

log = logging.getLogger(__name__)

FATAL_ERRORS = {"lost": Action.REBOOT, "reset": Action.RESET}
"""By the kind of an NvmlError."""
_REPEAT_SECONDS = 3600
_INCONCLUSIVE = ("timeout", "driver", "worker", "aborted")


class _Patient:
    """Each GPU has its own thread, since even a read of sysfs waits while it is being reset."""

    def __init__(self, look: Callable[["_Patient"], float | None], interval: float) -> None:
        self.heard: dict[str, Deadline] = {}
        """The driver's complaints, each with the time until which a repeat is ignored."""
        self.is_suspect = False
        self.xid: int | None = None
        """The one for which it is to be probed, if that is why."""
        # Each probe opens the GPU, and may get in the way of the very reset that it looks for.
        self.backoff = Backoff(interval, interval * 15)
        self.next_probe = Deadline(0)
        self.rest = Deadline(0)
        """Not even a new fault cuts this short, or a storm would keep the GPU open."""
        self.loop = Loop("health", partial(look, self))

    def hurry(self) -> None:
        self.backoff.reset()
        self.next_probe = Deadline(0)
        self.loop.wake()


class Health:
    def __init__(
        self,
        *,
        inventory: Inventory,
        ledger: Ledger,
        sysfs: Sysfs,
        nvml: Nvml,
        boot_id: str,
        overrides: Mapping[int, Action],
        interval: float,
    ) -> None:
        self._inventory = inventory
        self._ledger = ledger
        self._sysfs = sysfs
        self._nvml = nvml
        self._boot_id = boot_id
        self._overrides = overrides
        self._interval = interval
        self._lock = threading.Lock()
        self._patients: dict[str, _Patient] = {}

    def maintain(self) -> None:
        for address in self._inventory.snapshot.gpus:
            self._patient(address).loop.wake()

    start = maintain

    def report(
        self, address: str, xid: int, source: str, *, old: bool = False, recovery: int = 0
    ) -> None:
        """An `old` XID may have been dealt with since. `recovery` is what its text asks for."""
        if (gpu := self._served(address)) is None:
            return
        action = classify(xid, self._overrides)
        metrics.xids.labels(address, str(xid), action, source).inc()
        log.debug("%s logged XID %d, for which the action is %s", gpu, xid, action)
        if action == Action.PROBE:
            if needs := RECOVERY.get(recovery):
                self.condemn(gpu, xid, needs, on_probation=True)
            self._suspect(address, xid)
        elif action in (Action.RESET, Action.REBOOT):
            self.condemn(gpu, xid, action, on_probation=old)

    def report_complaint(self, address: str, message: str) -> None:
        """The driver has logged an error that is no XID. A probe decides what it means."""
        # Each of our own tries to open a GPU that does not start logs another.
        if (gpu := self._served(address)) is None or gpu.reason or gpu.pending:
            return
        # Some are harmless, and logged at each start of the GPU, and so at each probe.
        heard, kind = self._patient(address).heard, re.sub(r"0x\w+|\d", "", message)
        if kind not in heard or heard[kind].expired:
            heard[kind] = Deadline(_REPEAT_SECONDS)
            log.info("%s is to be probed, since the driver logged: %s", gpu, message)
            self._suspect(address, None)

    def check(self, address: str, checkup: Call) -> None:
        """Act on a routine checkup. Raises NvmlError if the GPU cannot be asked at all."""
        before = self._inventory.after_current_look().gpus.get(address)
        if before is None or before.verdict:
            return  # It has its probes.
        try:
            needs = msgspec.convert(checkup.result(), Checkup).needs
        except NvmlError as error:
            if error.kind not in ("", *FATAL_ERRORS):
                raise
            needs = FATAL_ERRORS.get(error.kind)
        if needs and self._served(address) and self._is_still_there(before):
            self.condemn(before, None, needs, on_probation=True)

    def condemn(self, gpu: Gpu, xid: int | None, action: Action, *, on_probation: bool) -> None:
        serial = self._sysfs.binding(gpu.address).serial
        uptime = math.ceil(time.monotonic()) if gpu.facts and gpu.facts.persistence else None
        new = Verdict(xid, action, timestamp(), self._boot_id, serial, None, on_probation, uptime)
        if self._amend(gpu, lambda last: last.joined(new) if last else new):
            self._patient(gpu.address).hurry()

    def _served(self, address: str) -> Gpu | None:
        """On VFIO, a fault is from an earlier life."""
        gpu = self._inventory.snapshot.gpus.get(address)
        return None if gpu is None or gpu.role.exclude or gpu.is_prebound else gpu

    def _is_still_there(self, gpu: Gpu) -> bool:
        now = self._inventory.refresh().gpus.get(gpu.address)
        return now is not None and not now.switch and now.binding == gpu.binding

    def _suspect(self, address: str, xid: int | None) -> None:
        patient = self._patient(address)
        patient.xid, patient.is_suspect = xid or patient.xid, True
        patient.hurry()

    def _amend(self, gpu: Gpu, edit: Callable[[Verdict | None], Verdict | None]) -> bool:
        """Whether that changed anything."""
        changed = False

        def apply(record: GpuRecord) -> GpuRecord:
            nonlocal changed
            verdict = edit(record.verdict)
            changed = verdict != record.verdict
            if changed and verdict is None:
                log.info("%s has recovered", gpu)
            return replace(record, verdict=verdict)

        self._ledger.amend(gpu.address, apply)
        if changed:
            self._inventory.refresh()
        return changed

    def _patient(self, address: str) -> _Patient:
        with self._lock:
            if address not in self._patients:
                self._patients[address] = _Patient(partial(self._look, address), self._interval)
                self._patients[address].loop.start()
            return self._patients[address]

    def _look(self, address: str, patient: _Patient) -> float | None:
        snapshot, verdict = self._inventory.snapshot, self._ledger.get(address).verdict
        if (gpu := snapshot.gpus.get(address)) is None:
            return None
        if verdict and gpu.is_prebound:  # NVML cannot probe it, and VFIO resets it.
            self._amend(gpu, lambda last: None if last is verdict else last)
        if gpu.binding.driver != NVIDIA_DRIVER or gpu.switch or gpu.role.exclude:
            return None
        if self._sysfs.is_unreachable(address):
            if verdict:  # Only a reset brings it back, and this may be one.
                self._amend(gpu, lambda last: last and last.confirmed(last.action))
            else:
                self.condemn(gpu, None, Action.REBOOT, on_probation=True)
            return None
        wanted = verdict or patient.is_suspect
        if not wanted or not snapshot.driver or self._nvml.is_stuck(address):
            return None
        if pause := max(patient.next_probe.remaining, patient.rest.remaining):
            return pause
        xid, patient.xid, patient.is_suspect = patient.xid, None, False
        patient.next_probe, started = Deadline(patient.backoff.next()), time.monotonic()
        if not self._probe(gpu, xid, snapshot.driver.nvml_library) and xid is not None:
            patient.xid, patient.is_suspect = patient.xid or xid, True
        patient.rest = Deadline(max(self._interval / 2, time.monotonic() - started))
        return 0

    def _probe(self, gpu: Gpu, xid: int | None, library: str) -> bool:
        """Whether it told us anything about the GPU."""
        verdict, checkup = self._ledger.get(gpu.address).verdict, None
        try:
            answer = self._nvml.call(library, "checkup", gpu.address, None)
            checkup = msgspec.convert(answer, Checkup)
        except NvmlError as error:
            log.info("%s failed a probe: %s", gpu, error)
            self._patient(gpu.address).heard = {}
            needs = FATAL_ERRORS.get(error.kind)
            if error.kind == "timeout" or (error.kind == "missing" and xid is None):
                self._inventory.note_failure(gpu.address, error)
            if error.kind in _INCONCLUSIVE:
                return False
        else:
            needs = checkup.needs
        if not self._is_still_there(gpu):
            return False
        if verdict is None:
            if needs or (checkup is None and xid is not None):
                self.condemn(gpu, xid, needs or Action.RESET, on_probation=True)
            return True
        judged: Verdict | None = verdict
        if needs:
            judged = verdict.confirmed(needs)
        elif checkup:
            rebound = verdict.predates(self._boot_id, gpu.binding.serial)
            judged = verdict.after(checkup, time.monotonic(), rebound=rebound)
        self._amend(gpu, lambda last: judged if last is verdict else last)  # Unless a fault came.
        return True
