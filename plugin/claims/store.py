"""The claims that are prepared on this node, in memory and on disk."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from plugin.claims.plan import Plan
from plugin.host.state import RecordFolder
from plugin.inventory.ledger import GpuRecord
from plugin.model.device import DeviceType
from plugin.runtime.status import Problem


class ClaimStore:
    """Records are not synced: they must outlive a killed process, but not a reboot."""

    def __init__(self, folder: Path, boot_id: str) -> None:
        self._current = folder / boot_id
        self._folder = RecordFolder(self._current, Plan, sync=False)
        self._lock = threading.RLock()
        self._plans: dict[str, Plan] = {}
        self._holders: dict[str, set[str]] = defaultdict(set)
        self._released = {path.stem for path in self._current.glob("*.released")}
        for plan in self._folder.load()[0].values():
            self.remember(plan)

    def get(self, uid: str) -> Plan | None:
        return self._plans.get(uid)

    def uids(self) -> list[str]:
        return list(self._plans)

    def plans(self) -> list[Plan]:
        return list(self._plans.values())

    def gpu_records(self) -> dict[str, GpuRecord]:
        """What the claims can tell of their GPUs' own records."""
        known: dict[str, GpuRecord] = {}
        for plan in self.plans():
            for grant in plan.held:
                kind = DeviceType.VFIO if grant.type == DeviceType.VFIO else DeviceType.GPU
                name = grant.allocation.device.partition("-mig-")[0]
                known.setdefault(grant.address, GpuRecord({kind: name}))
            for address, copy in plan.records.items():
                changes = {change.key: change for change in known[address].changes}
                for change in copy.changes:
                    users = changes[change.key].claims if change.key in changes else ()
                    changes[change.key] = replace(change, claims=users + change.claims)
                known[address] = replace(copy, changes=tuple(changes.values()))
        return known

    def is_held(self, address: str) -> bool:
        return bool(self._holders.get(address))

    def is_in_containers(self, address: str) -> bool:
        with self._lock:
            plans = (self._plans[uid] for uid in self._holders.get(address, ()))
            return any(plan.done for plan in plans)

    def holders(self, addresses: Iterable[str], *, besides: str) -> list[Plan]:
        with self._lock:
            uids = {uid for address in addresses for uid in self._holders[address]}
            return [self._plans[uid] for uid in sorted(uids - {besides})]

    def save(self, plan: Plan) -> None:
        self._folder.save(plan.claim.ref.uid, plan)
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

    def unmark(self, uid: str) -> None:
        with suppress(OSError):
            (self._current / f"{uid}.released").unlink(missing_ok=True)
            self._released.discard(uid)

    def of_earlier_boots(self) -> list[str]:
        uids = {path.stem for path in self._current.parent.glob("*/*.json")}
        return sorted(uids - self._plans.keys())

    def begin_boot(self) -> None:
        """Forget the earlier ones, and make this one's folder while the disk has room."""
        for folder in self._current.parent.glob("*"):
            if folder != self._current:
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self._current.mkdir(parents=True, exist_ok=True)

    def damaged(self) -> set[str]:
        return self._folder.damaged() - self._plans.keys()

    def problems(self) -> list[Problem]:
        return self._folder.problems()

    def improve(self, salvaged: Plan) -> None:
        """Replace a salvaged plan, if it is still there, with one that knows of more devices."""
        with self._lock:
            last = self._plans.get(salvaged.claim.ref.uid)
            if last and last.salvaged and len(salvaged.grants) > len(last.grants):
                self.remember(salvaged)

    def remember(self, plan: Plan) -> None:
        with self._lock:
            self._plans[plan.claim.ref.uid] = plan
            for address in plan.addresses:
                self._holders[address].add(plan.claim.ref.uid)
