"""Takes over the claims that the Go driver prepared. Its checkpoint is only ever read."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from plugin.claims.changelog import ChangeLog
from plugin.claims.plan import ClaimPlan, Phase, PlannedDevice
from plugin.claims.specs import KIND
from plugin.claims.steps.mig import MigInstance, MigModeOn
from plugin.claims.steps.mps import MpsDaemon
from plugin.claims.steps.sharing import COMPUTE_MODE, TIME_SLICE, GpuSetting
from plugin.claims.store import ClaimStore
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.model.changes import HardwareChange
from plugin.model.checkpoint import Checkpoint, GoClaim, Prepared, parse_checkpoint
from plugin.model.claim import Allocation, parse_claim
from plugin.model.claim_ref import UNKNOWN, ClaimRef, is_safe_uid
from plugin.model.device import DeviceType, vfio_uuid
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.model.opaque import KINDS
from plugin.model.partitions import switches_mode_freely
from plugin.runtime.status import Problem
from plugin.state.folder import RecordFolder

log = logging.getLogger(__name__)

CHECKPOINT, MARKS = "checkpoint.json", "adopted"
_ADOPTED, _RELEASED = "adopted", "released"


class Adoption:
    """Adopts each claim once we can serve all its devices, which may be never.

    Meanwhile the claim holds those that can be found, and keeps the Go driver's spec.
    """

    def __init__(
        self,
        data_dir: Path,
        store: ClaimStore,
        changes: ChangeLog,
        *,
        boot_id: str,
        pool: str,
        namespace: str,
    ) -> None:
        self._path = data_dir / CHECKPOINT
        self._store = store
        self._change_log = changes
        self._pool = pool
        self._namespace = namespace
        self._lock = threading.Lock()
        self._folder = RecordFolder(data_dir / MARKS, str, sync=True)
        self._marks = self._folder.load()[0] | dict.fromkeys(self._folder.damaged(), _ADOPTED)
        self._unsaved: set[str] = set()
        self._errors: dict[str, str] = {}
        self._checkpoint, self._damage = self._read()
        is_current = self._checkpoint.boot_id in ("", boot_id)
        if self._checkpoint.claims and not is_current:
            log.info("no claim is adopted from %s: it is from before the last reboot", self._path)
        self._waiting = {
            uid: claim
            for uid, claim in (self._checkpoint.claims or {}).items()
            if is_current
            and claim.checkpoint_state == "PrepareCompleted"
            and is_safe_uid(uid)
            and self._marks.get(claim.key(uid)) != _ADOPTED
        }

    @property
    def problems(self) -> list[Problem]:
        problems = [Problem("ClaimNotAdopted", error) for error in list(self._errors.values())]
        if self._damage and os.path.lexists(self._path):
            message = f"{self._damage}; delete it once the Go driver's pods have ended"
            problems.append(Problem("CheckpointDamaged", message))
        return problems + self._folder.problems()

    @property
    def is_saved(self) -> bool:
        """Whether a restart would know of every claim that was unprepared while it waited."""
        return not self._unsaved

    def adopt_ready_claims(self, snapshot: Snapshot) -> None:
        """Adopt whichever claims have come within reach."""
        if not self._waiting:
            return
        with self._lock:
            self._save_releases()
            # Those that have ended come last, so that what they shared is never without a user.
            for uid in sorted(self._waiting, key=self._is_released):
                try:
                    self._adopt(uid, self._waiting[uid], snapshot)
                except Unavailable:
                    continue
                except (PluginError, msgspec.ValidationError) as error:
                    if not self._is_released(uid):
                        self._errors[uid] = f"the Go driver's claim {uid} is not adopted: {error}"
                else:
                    del self._waiting[uid]
                    self._errors.pop(uid, None)

    def check_waiting_claims(self, plan: ClaimPlan, snapshot: Snapshot) -> None:
        """Until NVML has told which GPU is which, a claim that awaits adoption may hold any."""
        if not self._waiting:
            return
        with self._lock:
            if (uid := plan.uid) in self._errors:
                raise Busy(self._errors[uid])
            if uid in self._waiting and not self._is_released(uid):
                raise Unavailable("NVML has not answered yet")
        for device in plan.held:
            snapshot.gpu(device.address).require_usable(device.name)

    def release(self, uid: str) -> None:
        """If the claim awaits adoption, its changes will be undone once they are known."""
        if not self._waiting:
            return
        with self._lock:
            if theirs := self._waiting.get(uid):
                self._marks[theirs.key(uid)] = _RELEASED
                self._unsaved.add(theirs.key(uid))
                self._save_releases()
                self._errors.pop(uid, None)

    def _save_releases(self) -> None:
        """A full disk must not keep a pod from ending."""
        with suppress(PluginError):
            for key in list(self._unsaved):
                self._mark(key, self._marks[key])

    def _read(self) -> tuple[Checkpoint, str]:
        """The checkpoint, and what is wrong with it."""
        try:
            checkpoint = parse_checkpoint(self._path.read_bytes())
        except FileNotFoundError:
            return Checkpoint(), ""
        except (OSError, PluginError) as error:
            return Checkpoint(), f"no claim is adopted from {self._path}: {error}"
        damage = f"{self._path} fails its checksum, so its claims' changes will not be undone"
        return checkpoint, "" if checkpoint.intact else damage

    def _is_released(self, uid: str) -> bool:
        return self._marks.get(self._waiting[uid].key(uid)) == _RELEASED

    def _adopt(self, uid: str, theirs: GoClaim, snapshot: Snapshot) -> None:
        """The mark comes last, and all before it is safe to repeat."""
        plan, errors = self._plan(uid, theirs, snapshot)
        self._take_changes(plan, theirs, snapshot, mark_gpus=bool(errors))
        stored = self._store.get(uid)
        is_wanted = not self._is_released(uid) and (stored is None or stored.phase.is_placeholder)
        if errors:
            if is_wanted and (stored is None or stored.addresses <= plan.addresses):
                self._store.remember(plan)
            lasting = [error for error in errors if not isinstance(error, Unavailable)]
            raise (lasting or errors)[0]
        if is_wanted:
            copies = self._change_log.copies_for(plan.addresses, plan.owner)
            self._store.save(replace(plan, phase=Phase.ADOPTED, gpu_copies=copies))
        self._mark(theirs.key(uid), _ADOPTED)
        log.info("adopted the Go driver's claim %s, on %s", uid, ", ".join(map(str, plan.devices)))
        for device in plan.held:
            if device.type == DeviceType.VFIO:
                log.info(
                    "%s will stay bound to VFIO: the Go driver recorded no earlier driver", device
                )

    def _plan(
        self, uid: str, theirs: GoClaim, snapshot: Snapshot
    ) -> tuple[ClaimPlan, list[PluginError]]:
        """As much of the plan as can be made, and the errors that keep it from being whole."""
        ref = ClaimRef(UNKNOWN, UNKNOWN, uid)
        errors: list[PluginError] = []
        stored = {"metadata": {"uid": uid}, "status": theirs.status}
        claim = parse_claim(ref, stored | {"status": theirs.bare_status()}, self._pool)
        with _collecting(errors):
            claim = parse_claim(ref, stored, self._pool)
        devices = []
        for allocation in claim.allocations:
            with _collecting(errors):
                devices.append(device := _plan_device(allocation, theirs, snapshot))
                if not allocation.admin:
                    devices[-1] = replace(device, config=claim.config_for(allocation, device.type))
                _require_servable(device, snapshot.gpus[device.address])
        return ClaimPlan(claim, tuple(devices), Phase.AWAITING_ADOPTION), errors

    def _take_changes(
        self, plan: ClaimPlan, theirs: GoClaim, snapshot: Snapshot, *, mark_gpus: bool
    ) -> None:
        """With `mark_gpus`, a later try skips the GPUs done now: their changes may be undone."""
        if not self._checkpoint.intact:
            return
        prepared = theirs.devices()
        marks = {address: f"{theirs.key(plan.uid)}@{address}" for address in sorted(plan.addresses)}
        due = [a for a in marks if marks[a] not in self._marks and _is_known(snapshot.gpus[a])]
        for device in plan.held:
            if device.address in due:
                gpu = snapshot.gpus[device.address]
                for change in self._changes(device, gpu, prepared[device.name][0]):
                    self._change_log.begin(replace(change, done=True), plan.owner, device.address)
        # Only now, or a change could be undone before the one that stands on it is recorded.
        for address in due:
            if self._is_released(plan.uid):
                self._change_log.release_on(address, plan.uid)
            if mark_gpus:
                self._mark(marks[address], _ADOPTED)

    def _changes(
        self, device: PlannedDevice, gpu: GpuSnapshot, prepared: Prepared
    ) -> Iterator[HardwareChange]:
        """What the Go driver would have undone. Like it, we go by whether MIG is dynamic."""
        instance = gpu.facts.mig.instance_at(device.placement) if gpu.facts else None
        gi = prepared.concrete.gi if prepared.concrete else None
        if device.dynamic and gpu.facts and instance and instance.gi == gi:
            if switches_mode_freely(gpu.facts):
                yield MigModeOn()
            yield MigInstance(placement=instance.placement, gi=gi)
        if device.type == DeviceType.GPU:
            config = device.sharing and device.sharing.time_slicing_config
            if device.mps:
                yield GpuSetting(name=COMPUTE_MODE, before="Default", value="ExclusiveProcess")
            elif config and config.interval != "Default":
                yield GpuSetting(name=TIME_SLICE, before="Default", value=config.interval)
        if device.mps:
            yield MpsDaemon(id=device.mps, namespace=self._namespace)

    def _mark(self, key: str, mark: str) -> None:
        self._folder.save(key, mark)
        self._marks[key] = mark
        self._unsaved.discard(key)


@contextmanager
def _collecting(errors: list[PluginError]) -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        errors.append(error)


def _plan_device(allocation: Allocation, theirs: GoClaim, snapshot: Snapshot) -> PlannedDevice:
    if allocation.device not in (by_name := theirs.devices()):
        raise PluginError(f"its checkpoint does not say what {allocation.device} is")
    prepared, mps = by_name[allocation.device]
    if mps and not is_safe_uid(mps):
        raise PluginError(f"the id {mps!r} of its MPS daemon is unfit for a file name")
    gpu = _find(snapshot, prepared.uuid)
    if prepared.uuid == vfio_uuid(gpu.address):
        kind = DeviceType.VFIO
    else:
        kind = DeviceType.MIG if "-mig-" in allocation.device else DeviceType.GPU
    device = gpu.find_device(allocation.device)
    instances = gpu.facts.mig.instances if gpu.facts else ()
    placed = device or next((i for i in instances if i.uuid == prepared.uuid), None)
    return PlannedDevice(
        allocation,
        kind,
        gpu.address,
        KINDS[kind](),
        gpu.binding.driver,
        placement=placed.placement if placed else None,
        dynamic=bool(device and device.placement and device.counter_set),
        mps=None if allocation.admin else mps,
        extra_ids=tuple(i for i in prepared.device.cdi_ids or () if not i.startswith(KIND)),
    )


def _is_known(gpu: GpuSnapshot) -> bool:
    return gpu.availability.is_usable and not gpu.awaits_nvml


def _find(snapshot: Snapshot, uuid: str) -> GpuSnapshot:
    for gpu in snapshot.gpus.values():
        known = [gpu.facts.uuid, *(i.uuid for i in gpu.facts.mig.instances)] if gpu.facts else []
        if uuid in (vfio_uuid(gpu.address), *known):
            return gpu
    error = PluginError if snapshot.is_complete else Unavailable
    raise error(f"no GPU that answers has the UUID {uuid}")


def _require_servable(device: PlannedDevice, gpu: GpuSnapshot) -> None:
    """Otherwise we would take away the Go driver's spec, and have none to put in its place."""
    gpu.require_answer()
    if not gpu.availability.is_usable:
        if not device.allocation.admin:
            raise PluginError(f"{device} is not available: {gpu.availability.message}")
    elif gpu.find_device(device.name) is None:
        raise PluginError(f"{gpu} has no device named {device.name}; recreate its pod")
