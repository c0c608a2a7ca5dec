"""What both of the kubelet's APIs stand on: the host, our records and the inventory."""

import os
from pathlib import Path

from cdi.root import Root
from plugin.claims.allocator import Allocator
from plugin.claims.allotment import Allotments
from plugin.claims.edits import DeviceEdits
from plugin.claims.store import ClaimStore
from plugin.host.config_file import ConfigFile
from plugin.host.driver import DriverFinder, DriverSettings
from plugin.host.hook import export_hook
from plugin.host.live_settings import LiveSettings
from plugin.host.nvml.client import Nvml
from plugin.host.pci_ids import PciIds
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.casting import Casting
from plugin.inventory.device_files import DeviceFileMaker
from plugin.inventory.health import Health
from plugin.inventory.inventory import Inventory
from plugin.inventory.kernel_faults import follow_kernel_log
from plugin.inventory.ledger import Ledger
from plugin.inventory.prober import Prober
from plugin.inventory.problems import setup_problems
from plugin.inventory.snapshot import Gpu
from plugin.inventory.usage import Usage
from plugin.inventory.watchers import Watchers
from plugin.kubelet.advertiser import Advertiser
from plugin.kubelet.pod_resources import PodResources, follow_usage
from plugin.model.roles import DEVICE_PLUGIN, Role, parse_node_config
from plugin.model.settings import Settings
from plugin.runtime import metrics
from plugin.runtime.status import Status

_KMSG = "/dev/kmsg"


class Core:
    def __init__(self, settings: Settings, status: Status) -> None:
        self.status = status
        self.settings = LiveSettings(settings, status)
        # With nothing mounted there, we are on the host itself.
        view = settings.host_root if os.path.isdir(settings.host_root) else "/"
        self.host = host = Root(settings.host_prefix, view)
        self.sysfs = Sysfs(settings.sysfs_root, PciIds([Root("/", "/"), host]).product_name)
        self.proc = Proc(host)
        self.edits = DeviceEdits(host, self.sysfs, self.proc)
        socket = settings.pod_resources_socket
        if not socket.parent.exists() and host.exists(str(socket.parent)):
            socket = Path(host.in_view(str(socket)))  # The GPU Operator does not mount it for us.
        self.pod_resources = PodResources(socket)
        self._usage = Usage()
        self._spare_hook = export_hook(settings.data_dir)
        self._drivers = DriverFinder(self._driver_settings(), host, self.sysfs)
        self.nvml = Nvml(self.proc.path, settings.nvml_timeout, self._drivers.persistenced_folder)
        prober = Prober(self.nvml, settings.idle_check_interval, settings.pace)

        self.boot_id = boot_id = self.proc.boot_id()
        self.store = ClaimStore(settings.data_dir / "claims", boot_id)
        self.ledger = Ledger(settings.data_dir / "gpus", boot_id, self.store.gpu_records(), status)
        roles = ConfigFile(path, parse_node_config) if (path := settings.node_config) else None
        self.inventory = Inventory(
            host=host,
            sysfs=self.sysfs,
            proc=self.proc,
            drivers=self._drivers,
            prober=prober,
            ledger=self.ledger,
            casting=Casting(roles, settings.default_role, self._in_use),
            usage=self._usage,
            status=status,
        )
        self.monitors_health = settings.enabled("NVMLDeviceHealthCheck")
        self._health = Health(
            inventory=self.inventory,
            ledger=self.ledger,
            sysfs=self.sysfs,
            nvml=self.nvml,
            boot_id=boot_id,
            overrides=settings.xid_overrides,
            interval=settings.pace,
        )
        if self.monitors_health:
            prober.check_health = self._health.check
        self.watchers = Watchers(
            self.nvml, self._health, lambda: self.inventory.snapshot, self._is_watched
        )
        self._is_watching = False
        metrics.gpu_healthy.source = lambda: {
            (address,): not gpu.verdict for address, gpu in self.inventory.snapshot.gpus.items()
        }
        metrics.gpu_available.source = lambda: {
            (address,): not gpu.why_not for address, gpu in self.inventory.snapshot.gpus.items()
        }

    def ask_kubelet(self) -> None:
        settings = self.settings.current
        follow_usage(self.pod_resources, self._usage, self._on_usage, settings.rescan_interval)

    def start(self) -> None:
        settings = self.settings.current
        self.ask_kubelet()
        for address in () if self.monitors_health else self.ledger.records():
            self.ledger.note(address, verdict=None)
        self.inventory.refresh()
        maker = DeviceFileMaker(self.inventory.refresh, self.status)
        self.inventory.subscribe(lambda: maker.follow(self.inventory.snapshot))
        maker.start()
        if self.monitors_health:
            kmsg = self.host.in_view(_KMSG) if self.host.exists(_KMSG) else _KMSG
            follow_kernel_log(
                kmsg, settings.data_dir / "bookmarks", self.boot_id, self._health, self.status
            )
            self._is_watching = True
            self.watchers.start()
            self.inventory.subscribe(self.watchers.maintain)
            self._health.start()

    def advertiser(self) -> Advertiser:
        """It serves nothing until a GPU has the role `api: device-plugin`."""
        settings = self.settings.current
        advertiser = Advertiser(
            Allocator(self.inventory, self.settings, self._usage, Allotments(self.edits)),
            settings.device_plugin_dir,
            settings.kubelet_socket,
            self.pod_resources,
            self._usage.doubt,  # Another plugin may have granted GPUs until now.
            self.status,
        )
        self.inventory.subscribe(advertiser.maintain)
        return advertiser

    def watched_paths(self) -> list[str]:
        return [*self.inventory.watched_paths(), *self.settings.watched_paths()]

    def maintain(self) -> None:
        self.settings.reload()
        self._drivers.configure(self._driver_settings())
        self.inventory.refresh()
        self.ledger.flush()
        self.report_setup()
        if self.monitors_health:
            self._health.maintain()
            self.watchers.maintain()

    def report_setup(self) -> None:
        problems = setup_problems(
            self.inventory.snapshot, self.settings.current, self.nvml.why_shared
        )
        self.status.report("setup", *problems)

    def _on_usage(self) -> None:
        self.inventory.refresh()
        self.watchers.maintain()

    def _is_watched(self, gpu: Gpu) -> bool:
        in_use = self._usage.is_used(gpu) or self.store.is_in_containers(gpu.address)
        return in_use and self._is_watching

    def _in_use(self, gpu: Gpu, role: Role) -> bool:
        if role.api == DEVICE_PLUGIN and not role.exclude:
            return self._usage.may_be_used(gpu)
        return bool(gpu.changes) or self.store.is_held(gpu.address)

    def _driver_settings(self) -> DriverSettings:
        settings = self.settings.current
        return DriverSettings(
            settings.nvidia_driver_root,
            settings.container_driver_root,
            settings.nvidia_dev_root,
            settings.driver_library_path,
            settings.nvidia_cdi_hook_path,
            self._spare_hook,
            settings.cdi_disable_hooks,
        )
