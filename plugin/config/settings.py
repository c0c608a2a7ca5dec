"""How the daemon was told to run. `plugin.cli.flags` says what each field means.

Each component takes the one class that it needs. `Settings` is all of them together.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from plugin.config.gates import ON_BY_DEFAULT
from plugin.config.plugin_config import PluginFile, Replication
from plugin.model import DRIVER_NAME
from plugin.model.roles import Role
from plugin.model.xids import Action

KUBELET_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """The feature gates that were given."""

    feature_gates: dict[str, bool]

    def enabled(self, gate: str) -> bool:
        """A gate that was not given is off, unless it is one of those that are on by default."""
        return self.feature_gates.get(gate, gate in ON_BY_DEFAULT)


@dataclass(frozen=True, kw_only=True)
class PathSettings:
    """The folders that the daemon writes to."""

    kubelet_plugins_directory_path: Path
    cdi_root: Path

    @property
    def data_dir(self) -> Path:
        return self.kubelet_plugins_directory_path / DRIVER_NAME


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """Where the host and its NVIDIA driver are, and how long to wait for them."""

    host_root: str
    host_prefix: str
    sysfs_root: Path
    nvidia_driver_root: str
    container_driver_root: str
    nvidia_dev_root: str
    driver_library_path: tuple[str, ...]
    nvidia_cdi_hook_path: str
    cdi_disable_hooks: tuple[str, ...]
    nvml_timeout: float
    rebind_timeout: float


@dataclass(frozen=True, kw_only=True)
class InventorySettings(GateSettings):
    """The GPUs' roles, and how often the node is scanned."""

    node_config: Path | None
    passthrough: str
    api: str
    consumable_shares: str
    pod_resources_socket: Path
    rescan_interval: float
    idle_check_interval: float = 60.0

    @property
    def base_interval(self) -> float:
        """The seconds of which retries and rechecks are multiples."""
        return min(self.rescan_interval, 2.0)

    pace = base_interval  # Its old name.

    @property
    def default_role(self) -> Role:
        passthrough = self.passthrough if self.enabled("PassthroughSupport") else "never"
        mig = "dynamic" if self.enabled("DynamicMIG") else "static"
        return Role(passthrough=passthrough, api=self.api, mig=mig, shares=self.consumable_shares)


@dataclass(frozen=True, kw_only=True)
class HealthSettings(GateSettings):
    """Whether GPUs are monitored, and which XIDs count."""

    xid_actions: dict[int, Action]
    additional_xids_to_ignore: tuple[int, ...]

    @property
    def monitors_health(self) -> bool:
        return self.enabled("NVMLDeviceHealthCheck")

    @property
    def xid_overrides(self) -> dict[int, Action]:
        return dict.fromkeys(self.additional_xids_to_ignore, Action.IGNORE) | self.xid_actions


@dataclass(frozen=True, kw_only=True)
class DraSettings:
    """How to reach the API server and the kubelet's plugin registry."""

    node_name: str
    kubeconfig: str
    kube_api_qps: float
    kube_api_burst: int
    kubelet_registrar_directory_path: Path
    with_dra: bool = True
    """`nvidia-device-plugin` has no DRA, and so needs no API server."""


@dataclass(frozen=True, kw_only=True)
class MpsSettings:
    """The pods in which MPS daemons run."""

    namespace: str
    image_name: str
    image_pull_policy: str
    image_pull_secrets: tuple[str, ...]
    service_account_name: str


@dataclass(frozen=True, kw_only=True)
class DevicePluginSettings(PathSettings):
    """What the device-plugin API offers, and how a container is given it."""

    config_file: Path | None
    kubelet_socket: Path | None
    mig_strategy: str
    pass_device_specs: bool
    device_list_strategy: tuple[str, ...]
    device_id_strategy: str
    shared_devices_allocation_policy: str
    cdi_annotation_prefix: str
    gdrcopy_enabled: bool
    gds_enabled: bool
    mofed_enabled: bool
    fail_on_init_error: bool = False
    replication: Replication = field(default_factory=Replication)

    @property
    def device_plugin_dir(self) -> Path:
        return (self.kubelet_socket or Path(KUBELET_SOCKET)).parent

    @property
    def uses_cdi(self) -> bool:
        """Whether the device plugin answers with CDI devices."""
        return any(strategy.startswith("cdi-") for strategy in self.device_list_strategy)

    @property
    def passes_device_files(self) -> bool:
        """Whether the device plugin names device files to the kubelet."""
        only_cdi = all(strategy.startswith("cdi-") for strategy in self.device_list_strategy)
        return self.pass_device_specs and not only_cdi


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    """Where metrics, readiness and liveness are served."""

    http_endpoint: tuple[str, int] | None
    metrics_path: str
    healthcheck_port: int


@dataclass(frozen=True, kw_only=True)
class Settings(
    HostSettings,
    InventorySettings,
    HealthSettings,
    DraSettings,
    MpsSettings,
    DevicePluginSettings,
    ProbeSettings,
):
    """Every component's settings, with one field for each flag that has an effect."""

    given: frozenset[str] = frozenset()
    """The fields that a flag or a variable set."""

    def under(self, file: PluginFile) -> "Settings":
        """With the device plugin's file applied. It beats defaults, but not flags or variables."""
        values: dict[str, Any] = {k: v for k, v in file.values.items() if k not in self.given}
        return replace(self, **values) if values else self
