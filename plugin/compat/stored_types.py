"""Old classes for changes, plans and faults. Each delegates to the one that has replaced it."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from plugin.claims.plan import ClaimPlan, PlannedDevice, placeholder_plan
from plugin.claims.steps import STEPS
from plugin.claims.steps.vfio import Move
from plugin.inventory.snapshot import Snapshot
from plugin.model.changes import HardwareChange
from plugin.model.claim import Claim
from plugin.model.claim_ref import ClaimRef
from plugin.model.device import DeviceType
from plugin.model.fault import Fault
from plugin.model.mig import Placement
from plugin.model.xids import Action, Checkup
from plugin.state.codec import GpuCodec, convert, fault_from_record, fault_to_record
from plugin.state.format import FaultRecord, GpuRecord

_CODEC = GpuCodec(kind for step in STEPS for kind in step.kinds)


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True, tag_field="kind"):
    """Now `HardwareChange`."""

    boot_id: str = ""
    serial: int = 0
    claims: tuple[ClaimRef, ...] = ()
    done: bool = False
    failure: str = ""

    def upgraded(self) -> HardwareChange:
        return _CODEC.decode_change(msgspec.to_builtins(self))

    @property
    def key(self) -> object:
        return self.upgraded().key or type(self)

    @property
    def undoing(self) -> str:
        return self.upgraded().undo_action

    def belongs_to(self, uid: str) -> bool:
        return self.upgraded().is_owned_by(uid)


class Switch(Change, frozen=True):
    """Now `VfioRebind`."""

    moves: tuple[Move, ...]
    persistence: bool


class MigMode(Change, frozen=True):
    """Now `MigModeOn`."""


class Partition(Change, frozen=True):
    """Now `MigInstance`."""

    placement: Placement
    gi: int | None = None


class Setting(Change, frozen=True):
    """Now `GpuSetting`."""

    name: str
    before: str
    value: str


class MpsDaemon(Change, frozen=True):
    """Now in `plugin.claims.steps.mps`."""

    id: str
    namespace: str | None = None


class Plan(Struct, frozen=True):
    """Now `ClaimPlan`."""

    claim: Claim
    grants: tuple[PlannedDevice, ...]
    salvaged: bool = False
    done: bool = False
    adopted: bool = False
    records: dict[str, GpuRecord] = {}

    @property
    def held(self) -> list[PlannedDevice]:
        return ClaimPlan(self.claim, self.grants).held

    @property
    def addresses(self) -> set[str]:
        return ClaimPlan(self.claim, self.grants).addresses

    @property
    def switched(self) -> list[PlannedDevice]:
        return [d for d in self.held if d.is_passthrough and d.type != DeviceType.VFIO]

    @property
    def changes_hardware(self) -> bool:
        return bool(self.switched) or any(d.dynamic or d.sharing for d in self.held)


def salvage_plan(uid: str, devices: Iterable[str], snapshot: Snapshot) -> Plan:
    plan = placeholder_plan(uid, devices, snapshot)
    return Plan(plan.claim, plan.devices, salvaged=True)


class Verdict(FaultRecord, frozen=True):
    """Now `Fault`."""

    action: Action

    def upgraded(self) -> Fault:
        return fault_from_record(self)

    def __str__(self) -> str:
        return str(self.upgraded())

    def predates(self, boot_id: str, serial: int) -> bool:
        return self.upgraded().predates(boot_id, serial)

    def joined(self, later: "Verdict") -> "Verdict":
        return as_verdict(self.upgraded().joined(later.upgraded()))

    def confirmed(self, needs: Action) -> "Verdict":
        return as_verdict(self.upgraded().confirmed(needs))

    def after(self, checkup: Checkup, uptime: float, *, rebound: bool) -> "Verdict | None":
        fault = self.upgraded().after(checkup, uptime, rebound=rebound)
        return as_verdict(fault) if fault else None


def as_verdict(fault: Fault) -> Verdict:
    verdict: Verdict = convert(fault_to_record(fault), Verdict)
    return verdict
