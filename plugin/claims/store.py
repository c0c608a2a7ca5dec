"""The claims that are prepared on this node, in memory and on disk."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from plugin.claims.plan import ClaimPlan, Phase, PlannedDevice, placeholder_plan
from plugin.inventory.snapshot import Snapshot
from plugin.model.claim import Claim
from plugin.model.device import DeviceType
from plugin.runtime.status import Problem
from plugin.state.codec import GpuCodec, StoredGpu, convert
from plugin.state.folder import RecordFolder
from plugin.state.format import ClaimRecord, DeviceRecord, PlanRecord

FOLDER = "claims"


class ClaimStore:
    """One record for each claim. None is synced, since none means anything after a reboot."""

    def __init__(self, data_dir: Path, codec: GpuCodec, boot_id: str) -> None:
        self._codec = codec
        self._current = data_dir / FOLDER / boot_id
        self._folder = RecordFolder(self._current, PlanRecord, sync=False)
        self._lock = threading.RLock()
        self._plans: dict[str, ClaimPlan] = {}
        self._holders: dict[str, set[str]] = defaultdict(set)
        self._salvaged: dict[str, list[str]] = {}
        """The names in the spec of each claim whose record was damaged."""
        self._released = {path.stem for path in self._current.glob("*.released")}
        for plan in self._folder.load_as(self._from_record)[0].values():
            self.remember(plan)

    def get(self, uid: str) -> ClaimPlan | None:
        return self._plans.get(uid)

    def uids(self) -> list[str]:
        return list(self._plans)

    def plans(self) -> list[ClaimPlan]:
        return list(self._plans.values())

    def gpu_copies(self) -> dict[str, StoredGpu]:
        """What the claims can tell of their GPUs' own records."""
        known: dict[str, StoredGpu] = {}
        for plan in self.plans():
            for device in plan.held:
                kind = DeviceType.VFIO if device.type == DeviceType.VFIO else DeviceType.GPU
                name = device.name.partition("-mig-")[0]
                known.setdefault(device.address, StoredGpu({kind: name}))
            for address, copy in plan.gpu_copies.items():
                changes = {change.identity: change for change in known[address].changes}
                for change in copy.changes:
                    others = changes[change.identity].owners if change.identity in changes else ()
                    changes[change.identity] = replace(change, owners=others + change.owners)
                known[address] = replace(copy, changes=tuple(changes.values()))
        return known

    def is_held(self, address: str) -> bool:
        return bool(self._holders.get(address))

    def is_in_containers(self, address: str) -> bool:
        with self._lock:
            plans = (self._plans[uid] for uid in self._holders.get(address, ()))
            return any(plan.phase.is_prepared for plan in plans)

    def holders(self, addresses: Iterable[str], *, besides: str) -> list[ClaimPlan]:
        with self._lock:
            uids = {uid for address in addresses for uid in self._holders[address]}
            return [self._plans[uid] for uid in sorted(uids - {besides})]

    def save(self, plan: ClaimPlan) -> None:
        self._folder.save(plan.uid, self._to_record(plan))
        self.remember(plan)

    def delete(self, uid: str) -> None:
        self._folder.delete(uid)
        with self._lock:
            if plan := self._plans.pop(uid, None):
                for address in plan.addresses:
                    self._holders[address].discard(uid)

    def mark_released(self, uid: str) -> None:
        """Tell a restart that the claim's record is gone on purpose. This takes no disk space."""
        mark = self._current / f"{uid}.released"
        with suppress(OSError):
            try:
                mark.with_suffix(".json").rename(mark)
            except FileNotFoundError:
                mark.touch()
            self._released.add(uid)

    def released(self) -> set[str]:
        return self._released.copy()

    def unmark(self, uids: Iterable[str]) -> None:
        for uid in uids:
            with suppress(OSError):
                (self._current / f"{uid}.released").unlink(missing_ok=True)
                self._released.discard(uid)

    def of_earlier_boots(self) -> list[str]:
        uids = {path.stem for path in self._current.parent.glob("*/*.json")}
        return sorted(uids - self._plans.keys())

    def begin_boot(self) -> None:
        """Forget earlier boots, and make this one's folder while the disk has room."""
        for folder in self._current.parent.glob("*"):
            if folder != self._current:
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self._current.mkdir(parents=True, exist_ok=True)

    def damaged(self) -> set[str]:
        return self._folder.damaged() - self._plans.keys()

    def problems(self) -> list[Problem]:
        return self._folder.problems()

    def salvage(self, uid: str, names: list[str], snapshot: Snapshot) -> None:
        """Have a claim whose record is damaged hold the devices with these names."""
        self._salvaged[uid] = names
        self.remember(placeholder_plan(uid, names, snapshot))

    def update_salvaged(self, snapshot: Snapshot) -> None:
        """A GPU whose name was lost with its own record may have it again by now."""
        for uid, names in self._salvaged.items():
            plan = placeholder_plan(uid, names, snapshot)
            with self._lock:
                last = self._plans.get(uid)
                if last and last.phase.is_placeholder and len(plan.devices) > len(last.devices):
                    self.remember(plan)

    def remember(self, plan: ClaimPlan) -> None:
        """Like `save`, but in memory only."""
        with self._lock:
            self._plans[plan.uid] = plan
            for address in plan.addresses:
                self._holders[address].add(plan.uid)

    def _to_record(self, plan: ClaimPlan) -> PlanRecord:
        return PlanRecord(
            convert(plan.claim, ClaimRecord),
            convert(plan.devices, tuple[DeviceRecord, ...]),
            plan.phase.value,
            done=plan.phase.is_prepared,
            adopted=plan.phase == Phase.ADOPTED,
            records={address: self._codec.encode(gpu) for address, gpu in plan.gpu_copies.items()},
        )

    def _from_record(self, record: PlanRecord) -> ClaimPlan:
        return ClaimPlan(
            convert(record.claim, Claim),
            convert(record.grants, tuple[PlannedDevice, ...]),
            _phase_of(record),
            {address: self._codec.decode(gpu) for address, gpu in record.records.items()},
        )


def _phase_of(record: PlanRecord) -> Phase:
    """An earlier release wrote no phase, and a later one may have more."""
    with suppress(ValueError):
        return Phase(record.phase)
    if not record.done:
        return Phase.PREPARING
    return Phase.ADOPTED if record.adopted else Phase.PREPARED
