"""Decides what a claim gets, before anything is changed."""

from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from plugin.compat import old_names
from plugin.inventory.snapshot import Snapshot
from plugin.model.availability import Reason
from plugin.model.changes import Owner
from plugin.model.claim import Allocation, Claim
from plugin.model.claim_ref import UNKNOWN, ClaimRef
from plugin.model.device import DeviceType
from plugin.model.errors import Busy, PluginError
from plugin.model.mig import Placement
from plugin.model.opaque import KINDS, Config, GpuConfig, Sharing, VfioDeviceConfig
from plugin.model.roles import DRA
from plugin.state.codec import StoredGpu

__getattr__ = old_names(__name__)


class PlannedDevice(Struct, frozen=True):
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
    def name(self) -> str:
        return self.allocation.device

    @property
    def sharing(self) -> Sharing | None:
        return None if isinstance(self.config, VfioDeviceConfig) else self.config.sharing

    @property
    def is_passthrough(self) -> bool:
        return isinstance(self.config, VfioDeviceConfig)

    def collides_with(self, other: "PlannedDevice") -> bool:
        if self.address != other.address:
            return False
        if self.name == other.name:
            return not (self.allocation.share_id and other.allocation.share_id)
        return not (self.placement and other.placement) or self.placement.overlaps(other.placement)

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class Phase(StrEnum):
    """How far a claim has got. `gpu-dra claims` shows these spellings."""

    PREPARING = "preparing"
    PREPARED = "prepared"
    SALVAGED = "salvaged"
    """Its record was damaged. All that is known is which devices it holds."""
    AWAITING_ADOPTION = "held"
    """The Go driver prepared it, and we cannot serve all its devices yet."""
    ADOPTED = "adopted"
    """The Go driver prepared it, and its containers have the CDI ids that they got then."""

    @property
    def is_prepared(self) -> bool:
        return self in (Phase.PREPARED, Phase.ADOPTED)

    @property
    def is_placeholder(self) -> bool:
        """Whether the plan only keeps other claims off its devices. Such a one is never stored."""
        return self in (Phase.SALVAGED, Phase.AWAITING_ADOPTION)


class ClaimPlan(Struct, frozen=True):
    """A claim and the devices that it gets. It is enough to prepare the claim again."""

    claim: Claim
    devices: tuple[PlannedDevice, ...]
    phase: Phase = Phase.PREPARING
    gpu_copies: dict[str, StoredGpu] = {}
    """If it changes hardware, its part of each GPU's record: a copy, should that be lost."""

    @property
    def uid(self) -> str:
        return self.claim.ref.uid

    @property
    def owner(self) -> Owner:
        return Owner(self.uid, self.claim.ref)

    @property
    def held(self) -> list[PlannedDevice]:
        """Admin access only observes: it holds nothing and changes nothing."""
        return [device for device in self.devices if not device.allocation.admin]

    @property
    def addresses(self) -> set[str]:
        return {device.address for device in self.held}


def make_plan(claim: Claim, snapshot: Snapshot) -> ClaimPlan:
    devices = (_plan_device(claim, allocation, snapshot) for allocation in claim.allocations)
    return ClaimPlan(claim, tuple(devices))


def _plan_device(claim: Claim, allocation: Allocation, snapshot: Snapshot) -> PlannedDevice:
    address, kind = snapshot.locate(allocation.device)
    found_on = snapshot.gpus[address].binding.driver if address in snapshot.gpus else None
    planned = PlannedDevice(allocation, kind, address, _config(claim, allocation, kind), found_on)
    if kind != DeviceType.MIG or allocation.admin:
        return planned
    device = snapshot.gpu(address).require_device(allocation.device)
    return replace(planned, placement=device.placement, dynamic=device.counter_set is not None)


def _config(claim: Claim, allocation: Allocation, kind: DeviceType) -> Config:
    if kind == DeviceType.GPU and claim.asks_passthrough(allocation):
        return GpuConfig() if allocation.admin else claim.config_for(allocation, DeviceType.VFIO)
    return claim.config_for(allocation, kind)


def placeholder_plan(uid: str, names: Iterable[str], snapshot: Snapshot) -> ClaimPlan:
    """For a claim whose record is damaged, from the names of the devices in its CDI spec."""
    devices = []
    for name in names:
        if "-admin" in name:
            continue
        with suppress(PluginError):
            address, kind = snapshot.locate(name)
            listed = snapshot.gpus[address].find_device(name) if address in snapshot.gpus else None
            planned = PlannedDevice(Allocation(UNKNOWN, name), kind, address, KINDS[kind]())
            devices.append(replace(planned, placement=listed.placement if listed else None))
    claim = Claim(ClaimRef(UNKNOWN, UNKNOWN, uid), tuple(device.allocation for device in devices))
    return ClaimPlan(claim, tuple(devices), Phase.SALVAGED)


def check_offered(plan: ClaimPlan, snapshot: Snapshot) -> None:
    """The scheduler may have chosen from an offer that has since been withdrawn."""
    for device in plan.held:
        gpu = snapshot.gpu(device.address)
        if gpu.role.api != DRA:
            gpu.require_answer()  # Until then its role is a guess.
            raise gpu.refusal(device.name, "it is served by the device-plugin API")
        if gpu.availability.reason != Reason.UNHEALTHY:
            gpu.require_answer()
        if not gpu.availability.is_available:
            raise gpu.refusal(device.name, gpu.availability.message)
        if not device.is_passthrough:
            gpu.require_files()


def check_exclusive(plan: ClaimPlan, other: ClaimPlan) -> None:
    """The scheduler frees a GPU when its pod is deleted, even if the container still runs."""
    for device in plan.held:
        if any(map(device.collides_with, other.held)):
            raise Busy(
                f"{device} is still held by claim {other.claim.ref} (UID {other.uid}); the kubelet "
                "will retry once that claim's pod has stopped"
            )
