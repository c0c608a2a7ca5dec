"""The node as the commands show it. Its JSON is their `-o json`, so fields are only ever added."""

from msgspec import Struct

from plugin.model.roles import Role


class _Part(Struct, frozen=True, kw_only=True, rename="camel"):
    """Gives every part its camelCase JSON."""


class InstanceReport(_Part, frozen=True):
    """One MIG instance."""

    profile: str
    start: int
    size: int
    uuid: str | None
    ours: bool


class MigReport(_Part, frozen=True):
    """A GPU's MIG mode and instances."""

    enabled: bool
    pending: bool
    instances: list[InstanceReport]


class GpuReport(_Part, frozen=True):
    """One GPU, as `gpu-dra devices` shows it."""

    address: str
    name: str | None
    product: str | None
    uuid: str | None
    minor: int | None
    driver: str | None
    iommu_group: str | None
    numa_node: int | None
    role: dict[str, object]
    next_role: dict[str, object] | None
    health: str
    """`healthy`, `unhealthy` or `unknown`."""
    mig: MigReport | None
    holders: list[str]
    devices: list[str]
    """The names of those on offer."""
    why_not: str | None
    passthrough_obstacle: str | None
    stuck: list[str]
    """Changes whose undo has failed."""
    links: dict[str, str]
    """The path to each other GPU, by its address."""
    persistence: bool | None = None
    """Whether persistence mode is on; None unless NVML has answered."""
    state: str | None = None
    """With `reason` and `why_not`, its `Availability`."""
    reason: str | None = None


class DeviceReport(_Part, frozen=True):
    """One device of a claim."""

    name: str
    type: str
    address: str
    request: str
    mode: str


class ClaimReport(_Part, frozen=True):
    """One claim, as `gpu-dra claims` shows it."""

    namespace: str
    name: str
    uid: str
    state: str
    """`prepared`, `preparing`, `adopted`, `held` or `salvaged`."""
    pods: list[str]
    devices: list[DeviceReport]
    restores: list[str]


class ProblemReport(_Part, frozen=True):
    """One entry of the node's status."""

    reason: str
    message: str
    blocking: bool


class DriverReport(_Part, frozen=True):
    """The NVIDIA driver that was found."""

    root: str
    version: str
    missing_nodes: list[str]


class Setup(_Part, frozen=True):
    """The settings that a diagnosis needs."""

    node_name: str
    kubeconfig: str
    host_root: str
    cdi_root: str
    pod_resources_socket: str
    with_dra: bool
    needs_cdi: bool
    mps_namespace: str | None


class NodeReport(_Part, frozen=True):
    """All that the commands know about the node."""

    live: bool
    """Whether it is the daemon's. If none answers, a command scans the node by itself."""
    gpus: list[GpuReport]
    claims: list[ClaimReport]
    problems: list[ProblemReport]
    driver: DriverReport | None
    module_version: str | None
    setup: Setup


def role_fields(role: Role) -> dict[str, object]:
    return {name: getattr(role, name) for name in role.__struct_fields__}
