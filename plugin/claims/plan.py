"""Decides what a claim gets, before anything is changed."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from plugin.inventory.ledger import GpuRecord
from plugin.inventory.snapshot import Snapshot
from plugin.model.claim import UNKNOWN, Allocation, Claim, ClaimRef
from plugin.model.device import DeviceType
from plugin.model.errors import Busy, PluginError
from plugin.model.mig import Placement
from plugin.model.opaque import KINDS, Config, GpuConfig, Sharing, VfioDeviceConfig
from plugin.model.roles import DRA


class Grant(Struct, frozen=True, omit_defaults=True):
    """An allocated device, tied to its GPU and its configuration."""

    allocation: Allocation
    type: DeviceType
    address: str
    config: Config
    found_on: str | None = None
    """The GPU's driver before the claim, for whoever asks what unprepare will leave."""
    placement: Placement | None = None
    dynamic: bool = False
    """Whether its MIG instance is ours to make, should it not exist."""
    mps: str | None = None
    """The id of its MPS daemon."""
    extra_ids: tuple[str, ...] = ()
    """CDI ids in other specs of the Go driver's."""

    @property
    def sharing(self) -> Sharing | None:
        return None if isinstance(self.config, VfioDeviceConfig) else self.config.sharing

    def collides_with(self, other: "Grant") -> bool:
        if self.address != other.address:
            return False
        if self.allocation.device == other.allocation.device:
            return not (self.allocation.share_id and other.allocation.share_id)
        return not (self.placement and other.placement) or self.placement.overlaps(other.placement)

    @property
    def is_passthrough(self) -> bool:
        return isinstance(self.config, VfioDeviceConfig)

    def __str__(self) -> str:
        return f"{self.allocation.device} ({self.address})"


class Plan(Struct, frozen=True):
    claim: Claim
    grants: tuple[Grant, ...]
    salvaged: bool = False
    """Its record was damaged, or it awaits adoption. We go only by which devices it holds."""
    done: bool = False
    adopted: bool = False
    """The Go driver prepared it, and its containers have the CDI ids that they got then."""
    records: dict[str, GpuRecord] = {}
    """If it changes hardware, its part of its GPUs' records: a copy, should one be lost."""

    @property
    def changes_hardware(self) -> bool:
        return bool(self.switched) or any(grant.dynamic or grant.sharing for grant in self.held)

    @property
    def switched(self) -> list[Grant]:
        return [g for g in self.held if g.is_passthrough and g.type != DeviceType.VFIO]

    @property
    def held(self) -> list[Grant]:
        """Admin access only looks on: it holds nothing and changes nothing."""
        return [grant for grant in self.grants if not grant.allocation.admin]

    @property
    def addresses(self) -> set[str]:
        return {grant.address for grant in self.held}


def make_plan(claim: Claim, snapshot: Snapshot, gates: Callable[[str], bool]) -> Plan:
    grants = [_grant(claim, allocation, snapshot) for allocation in claim.allocations]
    for position, grant in enumerate(grants):
        if grant.allocation.admin or not grant.sharing:
            continue
        is_mps = grant.sharing.strategy == "MPS"
        if not gates(gate := "MPSSupport" if is_mps else "TimeSlicingSettings"):
            raise PluginError(f"{grant}: the gate {gate} is off; turn it on, or remove `sharing`")
        if is_mps and grant.allocation.share_id:
            raise PluginError(
                f"{grant}: MPS would lock out those who share it; ask for a GPU with no shares"
            )
        if is_mps:  # The devices that took one entry of configuration have one daemon.
            group = ",".join(g.allocation.device for g in grants if g.config is grant.config)
            digest = hashlib.sha256(group.encode()).hexdigest()[:5]
            grants[position] = replace(grant, mps=f"{claim.ref.uid}-{digest}")
    plan = Plan(claim, tuple(grants))
    _require_agreement(plan, plan)
    return replace(plan, done=not plan.changes_hardware)


def _grant(claim: Claim, allocation: Allocation, snapshot: Snapshot) -> Grant:
    address, kind = snapshot.locate(allocation.device)
    gpu = snapshot.gpus.get(address)
    grant = Grant(
        allocation,
        kind,
        address,
        _config(claim, allocation, kind),
        gpu.binding.driver if gpu else None,
    )
    if kind != DeviceType.MIG or allocation.admin:
        return grant
    device = snapshot.gpu(address).device(allocation.device)
    return replace(grant, placement=device.placement, dynamic=device.counter_set is not None)


def _config(claim: Claim, allocation: Allocation, kind: DeviceType) -> Config:
    if kind == DeviceType.GPU and claim.asks_passthrough(allocation):
        return GpuConfig() if allocation.admin else claim.config_for(allocation, DeviceType.VFIO)
    return claim.config_for(allocation, kind)


def salvage_plan(uid: str, devices: Iterable[str], snapshot: Snapshot) -> Plan:
    grants = []
    for name in (name for name in devices if "-admin" not in name):
        with suppress(PluginError):
            address, kind = snapshot.locate(name)
            listed = snapshot.gpus[address].devices if address in snapshot.gpus else ()
            placement = next((d.placement for d in listed if d.name == name), None)
            grants.append(
                Grant(Allocation(UNKNOWN, name), kind, address, KINDS[kind](), None, placement)
            )
    claim = Claim(ClaimRef(UNKNOWN, UNKNOWN, uid), tuple(g.allocation for g in grants))
    return Plan(claim, tuple(grants), salvaged=True)


def check_offered(plan: Plan, snapshot: Snapshot) -> None:
    """The scheduler may have chosen from an offer that has since been withdrawn."""
    for grant in plan.held:
        gpu = snapshot.gpu(grant.address)
        why = (
            str(gpu.verdict or gpu.withheld)
            if gpu.role.api == DRA
            else "it is served by the device-plugin API"
        )
        if why and (gpu.verdict or not gpu.pending):
            raise Busy(f"{grant} is not available: {why}")
        if not (grant.is_passthrough or gpu.reason or gpu.pending):
            gpu.require_files()


def check_exclusive(plan: Plan, others: Iterable[Plan]) -> None:
    """The scheduler frees a GPU when its pod is deleted, even if the container still runs."""
    for other in others:
        for grant in plan.held:
            if any(map(grant.collides_with, other.held)):
                raise Busy(
                    f"{grant} is still held by claim {other.claim.ref} (UID {other.claim.ref.uid})"
                    "; the kubelet will retry once that claim's pod has stopped"
                )
        _require_agreement(plan, other)


def _require_agreement(plan: Plan, other: Plan) -> None:
    """A device has one time slice, however many share it."""
    theirs = {grant.allocation.device: grant.sharing for grant in other.held}
    for grant in plan.held:
        if theirs.get(grant.allocation.device, grant.sharing) != grant.sharing:
            raise Busy(
                f"{grant} is shared with claim {other.claim.ref}, whose `sharing` differs; "
                "give both the same"
            )
