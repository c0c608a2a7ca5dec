"""What is on disk, field by field. Every later release reads it, and every earlier one too.

So a field is only ever added, with a default. The working types can change freely:
`plugin.state.codec` and `plugin.claims.store` convert. Opaque configuration is stored as users
write it, which is a public format already.
"""

from typing import Any

from msgspec import Struct

from plugin.model.opaque import Config

FIRST_KINDS = frozenset({"Switch", "MigMode", "Partition", "Setting", "MpsDaemon"})
"""The kinds of change that the first release (commit 86ae226) knows. Any other in `changes` would
make it set the whole record aside. This set never grows."""

StoredChange = dict[str, Any]
"""The fields of `ChangeRecord`, beside those of its kind."""


class _Record(Struct, frozen=True, omit_defaults=True):
    """Leaves out defaults when written, and ignores unknown fields when read."""


class ClaimRefRecord(_Record, frozen=True):
    """A claim's identity."""

    namespace: str
    name: str
    uid: str


class PlacementRecord(_Record, frozen=True):
    """A MIG profile at one place on its GPU."""

    profile: int
    start: int
    size: int


class ProfileRecord(_Record, frozen=True):
    """A MIG profile."""

    id: int
    name: str
    size: int
    starts: tuple[int, ...]
    capacity: dict[str, int]


class InstanceRecord(_Record, frozen=True):
    """A MIG instance."""

    placement: PlacementRecord
    gi: int
    ci: int = 0
    uuid: str | None = None
    index: int = 0


class MigRecord(_Record, frozen=True):
    """A GPU's MIG mode, profiles and instances."""

    enabled: bool = False
    pending: bool = False
    profiles: tuple[ProfileRecord, ...] = ()
    instances: tuple[InstanceRecord, ...] = ()


class FactsRecord(_Record, frozen=True):
    """NVML's last answer about a GPU."""

    uuid: str
    minor: int
    product: str | None = None
    brand: str | None = None
    architecture: str | None = None
    compute_capability: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    addressing_mode: str | None = None
    memory: int | None = None
    persistence: bool = False
    mig: MigRecord = MigRecord()
    nvlinks: dict[str, int] = {}


class RoleRecord(_Record, frozen=True):
    """A GPU's role."""

    exclude: bool = False
    passthrough: str = "prebound"
    api: str = "dra"
    mig: str = "static"
    shares: str = "disabled"


class FaultRecord(_Record, frozen=True):
    """A GPU's fault."""

    xid: int | None
    action: str
    time: str
    boot_id: str
    serial: int
    energy: int | None = None
    on_probation: bool = False
    uptime: int | None = None


class ChangeRecord(_Record, frozen=True):
    """The fields that every change has, whatever its kind."""

    kind: str
    boot_id: str = ""
    serial: int = 0
    claims: tuple[ClaimRefRecord, ...] = ()
    other_owners: tuple[str, ...] = ()
    """The first release does not see these, and so undoes a change that no claim uses."""
    done: bool = False
    failure: str = ""


class GpuRecord(_Record, frozen=True):
    """`gpus/<PCI address>.json`."""

    names: dict[str, str] = {}
    facts: FactsRecord | None = None
    role: RoleRecord | None = None
    changes: tuple[StoredChange, ...] = ()
    """Those of `FIRST_KINDS`."""
    later_changes: tuple[StoredChange, ...] = ()
    """Those of kinds that were added later."""
    verdict: FaultRecord | None = None
    lost_in_boot: str | None = None


class AllocationRecord(_Record, frozen=True):
    """One device that the scheduler chose."""

    request: str
    device: str
    admin: bool = False
    share_id: str | None = None
    device_class: str | None = None


class ConfigEntryRecord(_Record, frozen=True):
    """One entry of a claim's opaque configuration."""

    requests: tuple[str, ...]
    config: Config


class ClaimRecord(_Record, frozen=True):
    """What was read from a ResourceClaim."""

    ref: ClaimRefRecord
    allocations: tuple[AllocationRecord, ...]
    entries: tuple[ConfigEntryRecord, ...] = ()
    pod_claim_name: str | None = None
    pods: tuple[str, ...] = ()
    pod_uids: tuple[str, ...] = ()


class DeviceRecord(_Record, frozen=True):
    """One device of a prepared claim."""

    allocation: AllocationRecord
    type: str
    address: str
    config: Config
    found_on: str | None = None
    placement: PlacementRecord | None = None
    dynamic: bool = False
    mps: str | None = None
    extra_ids: tuple[str, ...] = ()


class PlanRecord(Struct, frozen=True):
    """`claims/<boot id>/<claim UID>.json`."""

    claim: ClaimRecord
    grants: tuple[DeviceRecord, ...]
    phase: str = ""
    """The first release has none. It reads and writes the next three fields in its place."""
    salvaged: bool = False
    done: bool = False
    adopted: bool = False
    records: dict[str, GpuRecord] = {}


class BookmarkRecord(Struct):
    """`bookmarks/kernel-log.json`: the last XID in the kernel's log that was acted on."""

    boot_id: str
    sequence: int
