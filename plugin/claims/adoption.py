"""Takes over the claims that the Go driver prepared. Its checkpoint is only ever read."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from plugin.claims.journal import Journal
from plugin.claims.plan import Grant, Plan
from plugin.claims.sharing import COMPUTE_MODE, TIME_SLICE
from plugin.claims.specs import KIND
from plugin.claims.store import ClaimStore
from plugin.host.state import RecordFolder
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.model.changes import Change, MigMode, MpsDaemon, Partition, Setting
from plugin.model.checkpoint import Checkpoint, GoClaim, Prepared, parse_checkpoint
from plugin.model.claim import UNKNOWN, Allocation, ClaimRef, is_safe_uid, parse_claim
from plugin.model.device import DeviceType, vfio_uuid
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.model.opaque import KINDS
from plugin.model.partitions import switches_mode_freely
from plugin.runtime.status import Problem

log = logging.getLogger(__name__)

CHECKPOINT, MARKS = "checkpoint.json", "adopted"
_ADOPTED, _RELEASED = "adopted", "released"


class Adoption:
    """A claim waits here until we can serve all its devices, which may be never.

    Meanwhile it holds those that can be found, and its containers go by the Go driver's spec.
    """

    def __init__(
        self,
        data_dir: Path,
        store: ClaimStore,
        journal: Journal,
        *,
        boot_id: str,
        pool: str,
        namespace: str,
    ) -> None:
        self._path = data_dir / CHECKPOINT
        self._store = store
        self._journal = journal
        self._pool = pool
        self._namespace = namespace
        self._lock = threading.Lock()
        self._folder = RecordFolder(data_dir / MARKS, str, sync=True)
        self._marks = self._folder.load()[0] | dict.fromkeys(self._folder.damaged(), _ADOPTED)
        self._unsaved: set[str] = set()
        self._faults: dict[str, str] = {}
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
        problems = [Problem("ClaimNotAdopted", fault) for fault in list(self._faults.values())]
        if self._damage and os.path.lexists(self._path):
            message = f"{self._damage}; delete it once the Go driver's pods have ended"
            problems.append(Problem("CheckpointDamaged", message))
        return problems + self._folder.problems()

    @property
    def is_saved(self) -> bool:
        """Whether a restart would know of every release."""
        return not self._unsaved

    def catch_up(self, snapshot: Snapshot) -> None:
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
                        self._faults[uid] = f"the Go driver's claim {uid} is not adopted: {error}"
                else:
                    del self._waiting[uid]
                    self._faults.pop(uid, None)

    def require_settled(self, plan: Plan, snapshot: Snapshot) -> None:
        """Until NVML has told which GPU is which, a claim that is waiting may have any."""
        if not self._waiting:
            return
        with self._lock:
            if (uid := plan.claim.ref.uid) in self._faults:
                raise Busy(self._faults[uid])
            if uid in self._waiting and not self._is_released(uid):
                raise Unavailable("NVML has not answered yet")
        for grant in plan.held:
            if (gpu := snapshot.gpu(grant.address)).pending or gpu.reason:
                gpu.device(grant.allocation.device)  # Raises, with the reason.

    def release(self, uid: str) -> None:
        """If the claim is still waiting, what it has will become a debt once that is known."""
        if not self._waiting:
            return
        with self._lock:
            if theirs := self._waiting.get(uid):
                self._marks[theirs.key(uid)] = _RELEASED
                self._unsaved.add(theirs.key(uid))
                self._save_releases()
                self._faults.pop(uid, None)

    def _save_releases(self) -> None:
        """A full disk must not keep a pod from ending."""
        with suppress(PluginError):
            for key in list(self._unsaved):
                self._mark(key, self._marks[key])

    def _read(self) -> tuple[Checkpoint, str]:
        """Also what is wrong with it."""
        try:
            checkpoint = parse_checkpoint(self._path.read_bytes())
        except FileNotFoundError:
            return Checkpoint(), ""
        except (OSError, PluginError) as error:
            return Checkpoint(), f"no claim is adopted from {self._path}: {error}"
        damage = f"{self._path} fails its checksum, so what its claims set up will be left"
        return checkpoint, "" if checkpoint.intact else damage

    def _is_released(self, uid: str) -> bool:
        return self._marks.get(self._waiting[uid].key(uid)) == _RELEASED

    def _adopt(self, uid: str, theirs: GoClaim, snapshot: Snapshot) -> None:
        """The mark comes last, and all before it is safe to repeat."""
        plan, faults = self._plan(uid, theirs, snapshot)
        self._take_changes(plan, theirs, snapshot, for_good=bool(faults))
        stored = self._store.get(uid)
        is_wanted = not self._is_released(uid) and (stored is None or stored.salvaged)
        if faults:
            if is_wanted and (stored is None or stored.addresses <= plan.addresses):
                self._store.remember(replace(plan, salvaged=True))
            raise min(faults, key=lambda fault: isinstance(fault, Unavailable))
        if is_wanted:
            records = {a: self._journal.copy_for(a, plan.claim.ref) for a in plan.addresses}
            self._store.save(replace(plan, done=True, records=records))
        self._mark(theirs.key(uid), _ADOPTED)
        log.info("adopted the Go driver's claim %s, on %s", uid, ", ".join(map(str, plan.grants)))
        for grant in (grant for grant in plan.held if grant.type == DeviceType.VFIO):
            log.info("%s will stay bound to VFIO: the Go driver recorded no earlier driver", grant)

    def _plan(
        self, uid: str, theirs: GoClaim, snapshot: Snapshot
    ) -> tuple[Plan, list[PluginError]]:
        """As much of it as can be made, and why that is not all."""
        ref, faults = ClaimRef(UNKNOWN, UNKNOWN, uid), list[PluginError]()
        stored = {"metadata": {"uid": uid}, "status": theirs.status}
        claim = parse_claim(ref, stored | {"status": theirs.bare_status()}, self._pool)
        with _noting(faults):
            claim = parse_claim(ref, stored, self._pool)
        grants = []
        for allocation in claim.allocations:
            with _noting(faults):
                grants.append(grant := _grant(allocation, theirs, snapshot))
                if not allocation.admin:
                    grants[-1] = replace(grant, config=claim.config_for(allocation, grant.type))
                _require_servable(grant, snapshot.gpus[grant.address])
        return Plan(claim, tuple(grants), adopted=True), faults

    def _take_changes(
        self, plan: Plan, theirs: GoClaim, snapshot: Snapshot, *, for_good: bool
    ) -> None:
        """`for_good` marks each GPU: a later try must not bring back a debt that has been paid."""
        ref, devices = plan.claim.ref, theirs.devices()
        for address in sorted(plan.addresses) if self._checkpoint.intact else ():
            gpu, key = snapshot.gpus[address], f"{theirs.key(ref.uid)}@{address}"
            if gpu.pending or gpu.reason or key in self._marks:
                continue
            for grant in (grant for grant in plan.held if grant.address == address):
                for change in self._changes(grant, gpu, devices[grant.allocation.device][0]):
                    self._journal.begin(address, replace(change, done=True), ref)
                    if self._is_released(ref.uid):
                        self._journal.disown(address, ref.uid)
            if for_good:
                self._mark(key, _ADOPTED)

    def _changes(self, grant: Grant, gpu: Gpu, prepared: Prepared) -> Iterator[Change]:
        """What the Go driver would have undone. Like it, we go by whether MIG is dynamic."""
        instance = gpu.facts.mig.instance_at(grant.placement) if gpu.facts else None
        gi = prepared.concrete.gi if prepared.concrete else None
        if grant.dynamic and gpu.facts and instance and instance.gi == gi:
            if switches_mode_freely(gpu.facts):
                yield MigMode()
            yield Partition(placement=instance.placement, gi=gi)
        if grant.type == DeviceType.GPU:
            config = grant.sharing and grant.sharing.time_slicing_config
            if grant.mps:
                yield Setting(name=COMPUTE_MODE, before="Default", value="ExclusiveProcess")
            elif config and config.interval != "Default":
                yield Setting(name=TIME_SLICE, before="Default", value=config.interval)
        if grant.mps:
            yield MpsDaemon(id=grant.mps, namespace=self._namespace)

    def _mark(self, key: str, mark: str) -> None:
        self._folder.save(key, mark)
        self._marks[key] = mark
        self._unsaved.discard(key)


@contextmanager
def _noting(faults: list[PluginError]) -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        faults.append(error)


def _grant(allocation: Allocation, theirs: GoClaim, snapshot: Snapshot) -> Grant:
    if allocation.device not in (devices := theirs.devices()):
        raise PluginError(f"its checkpoint does not say what {allocation.device} is")
    prepared, mps = devices[allocation.device]
    if mps and not is_safe_uid(mps):
        raise PluginError(f"the id {mps!r} of its MPS daemon is unfit for a file name")
    gpu = _find(snapshot, prepared.uuid)
    kind = DeviceType.MIG if "-mig-" in allocation.device else DeviceType.GPU
    kind = DeviceType.VFIO if prepared.uuid == vfio_uuid(gpu.address) else kind
    device = next((d for d in gpu.devices if d.name == allocation.device), None)
    instances = gpu.facts.mig.instances if gpu.facts else ()
    placed = device or next((i for i in instances if i.uuid == prepared.uuid), None)
    return Grant(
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


def _find(snapshot: Snapshot, uuid: str) -> Gpu:
    for gpu in snapshot.gpus.values():
        known = [gpu.facts.uuid, *(i.uuid for i in gpu.facts.mig.instances)] if gpu.facts else []
        if uuid in (vfio_uuid(gpu.address), *known):
            return gpu
    error = PluginError if snapshot.settled else Unavailable
    raise error(f"no GPU that answers has the UUID {uuid}")


def _require_servable(grant: Grant, gpu: Gpu) -> None:
    """Otherwise we would take away the Go driver's spec, and have none to put in its place."""
    gpu.require_known()
    if gpu.reason and not grant.allocation.admin:
        raise PluginError(f"{grant} is not available: {gpu.reason}")
    if not gpu.reason and all(device.name != grant.allocation.device for device in gpu.devices):
        raise PluginError(f"{gpu} has no device named {grant.allocation.device}; recreate its pod")
