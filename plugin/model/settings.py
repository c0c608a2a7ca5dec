"""How the daemon was told to run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from plugin.model import DRIVER_NAME
from plugin.model.plugin_config import PluginFile, Replication
from plugin.model.roles import Role
from plugin.model.xids import Action

KUBELET_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field for each flag that has an effect; `plugin.cli.flags` says what each means."""

    node_name: str
    node_config: Path | None
    feature_gates: dict[str, bool]
    passthrough: str
    api: str
    consumable_shares: str
    xid_actions: dict[int, Action]
    additional_xids_to_ignore: tuple[int, ...]

    namespace: str
    image_name: str
    image_pull_policy: str
    image_pull_secrets: tuple[str, ...]
    service_account_name: str

    kubeconfig: str
    kube_api_qps: float
    kube_api_burst: int
    kubelet_registrar_directory_path: Path
    kubelet_plugins_directory_path: Path
    cdi_root: Path

    nvidia_driver_root: str
    container_driver_root: str
    nvidia_dev_root: str
    driver_library_path: tuple[str, ...]
    nvidia_cdi_hook_path: str
    host_root: str
    host_prefix: str
    sysfs_root: Path

    http_endpoint: tuple[str, int] | None
    metrics_path: str
    healthcheck_port: int

    rescan_interval: float
    nvml_timeout: float
    rebind_timeout: float
    idle_check_interval: float = 60.0

    config_file: Path | None
    kubelet_socket: Path | None
    pod_resources_socket: Path
    mig_strategy: str
    pass_device_specs: bool
    device_list_strategy: tuple[str, ...]
    device_id_strategy: str
    shared_devices_allocation_policy: str
    cdi_annotation_prefix: str
    cdi_disable_hooks: tuple[str, ...]
    gdrcopy_enabled: bool
    gds_enabled: bool
    mofed_enabled: bool
    fail_on_init_error: bool = False
    replication: Replication = field(default_factory=Replication)

    with_dra: bool = True
    """`nvidia-device-plugin` has no DRA, and so needs no API server."""
    given: frozenset[str] = frozenset()
    """The fields that a flag or a variable set."""

    def under(self, file: PluginFile) -> "Settings":
        """The file beats defaults, and nothing else."""
        values: dict[str, Any] = {k: v for k, v in file.values.items() if k not in self.given}
        return replace(self, **values) if values else self

    @property
    def device_plugin_dir(self) -> Path:
        return (self.kubelet_socket or Path(KUBELET_SOCKET)).parent

    @property
    def data_dir(self) -> Path:
        return self.kubelet_plugins_directory_path / DRIVER_NAME

    @property
    def pace(self) -> float:
        """The seconds from which retries and rechecks are reckoned. Only idle looks are slower."""
        return min(self.rescan_interval, 2.0)

    @property
    def default_role(self) -> Role:
        passthrough = self.passthrough if self.enabled("PassthroughSupport") else "never"
        mig = "dynamic" if self.feature_gates.get("DynamicMIG") else "static"
        return Role(passthrough=passthrough, api=self.api, mig=mig, shares=self.consumable_shares)

    @property
    def uses_cdi(self) -> bool:
        """Whether the device plugin answers with CDI devices."""
        return any(strategy.startswith("cdi-") for strategy in self.device_list_strategy)

    @property
    def passes_device_files(self) -> bool:
        """Whether the device plugin names device files to the kubelet."""
        only_cdi = all(strategy.startswith("cdi-") for strategy in self.device_list_strategy)
        return self.pass_device_specs and not only_cdi

    @property
    def xid_overrides(self) -> dict[int, Action]:
        return dict.fromkeys(self.additional_xids_to_ignore, Action.IGNORE) | self.xid_actions

    def enabled(self, gate: str) -> bool:
        """Whether a feature that is on by default has been left on."""
        return self.feature_gates.get(gate, True)
