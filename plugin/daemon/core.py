"""Wires what both of the kubelet's APIs stand on: the host, the records, the inventory and undo."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdi.root import Root
from plugin.claims.changelog import ChangeLog
from plugin.claims.edits import DeviceEdits
from plugin.claims.locks import Locks
from plugin.claims.step import StepContext
from plugin.claims.steps import STEPS
from plugin.claims.store import ClaimStore
from plugin.claims.undo import UndoRunner
from plugin.config.live_settings import LiveSettings
from plugin.config.node_config import parse_node_config
from plugin.config.settings import DraSettings, HostSettings, Settings
from plugin.config.watched_file import WatchedFile
from plugin.health.faults import Faults
from plugin.health.monitor import HealthMonitor
from plugin.host.driver import DriverFinder, DriverSettings
from plugin.host.hook import export_hook
from plugin.host.nvml.client import Call, Nvml
from plugin.host.pci_ids import PciIds
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.host.tools import Tools
from plugin.inventory.availability import Circumstances
from plugin.inventory.inventory import Inventory
from plugin.inventory.prober import Prober
from plugin.inventory.problems import setup_problems
from plugin.inventory.roles import RoleResolver
from plugin.inventory.scanner import Scanner
from plugin.inventory.snapshot import Snapshot
from plugin.inventory.usage import Usage
from plugin.kubelet.pod_resources import PodResources
from plugin.runtime.status import Status
from plugin.runtime.timing import Clock, monotonic
from plugin.runtime.watchdog import Watchdog
from plugin.state.codec import GpuCodec
from plugin.state.gpus import GpuStore

if TYPE_CHECKING:
    from plugin.kube.api import Api


class Core:
    """Builds the shared parts. Nothing runs until `start`."""

    def __init__(
        self,
        settings: Settings,
        status: Status,
        *,
        on_snapshot: Callable[[Snapshot], None] = lambda _snapshot: None,
        on_usage: Callable[[], None] = lambda: None,
        clock: Clock = monotonic,
    ) -> None:
        """`on_usage` is called after each of the kubelet's answers about pods and their GPUs."""
        self._on_snapshot = on_snapshot
        self._on_usage = on_usage
        self.status = status
        self.clock = clock
        self.watchdog = Watchdog(status, self._on_stall, clock)
        self.settings = LiveSettings(settings, status, self.watchdog, self._on_settings)
        self.api = cache(partial(_connect, settings))
        self._server_keeps_counters = True
        self._wire_host(settings)
        self._wire_records(settings)
        self._wire_inventory(settings)
        self._wire_steps(settings)

    def _wire_host(self, settings: Settings) -> None:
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
        self._our_hook = export_hook(settings.data_dir)
        self._drivers = DriverFinder(self._driver_settings(settings), host, self.sysfs)
        self.nvml = Nvml(self.proc.path, settings.nvml_timeout, self._drivers.persistenced_folder)

    def _wire_records(self, settings: Settings) -> None:
        self.boot_id = self.proc.boot_id()
        codec = GpuCodec(kind for step in STEPS for kind in step.kinds)
        self.claims = ClaimStore(settings.data_dir, codec, self.boot_id)
        self.gpus = GpuStore(settings.data_dir, codec, self.boot_id, self.claims.gpu_copies())
        self.changes = ChangeLog(self.gpus, self.sysfs, self.boot_id)

    def _wire_inventory(self, settings: Settings) -> None:
        self._files: list[WatchedFile[Any]] = [self.settings.file] if self.settings.file else []
        node_config = None
        if path := settings.node_config:
            node_config = WatchedFile(path, parse_node_config, self.watchdog, self._rescan)
            self._files.append(node_config)
        self.usage = Usage(
            self.pod_resources, self._on_kubelet_answer, settings.rescan_interval, self.clock
        )
        prober = Prober(
            self.nvml,
            interval=settings.idle_check_interval,
            base_interval=settings.base_interval,
            on_answer=self._rescan,
            check_health=self._check_health if settings.monitors_health else None,
            clock=self.clock,
        )
        scanner = Scanner(
            host=self.host,
            sysfs=self.sysfs,
            proc=self.proc,
            drivers=self._drivers,
            prober=prober,
            store=self.gpus,
            roles=RoleResolver(node_config, settings.default_role, self.usage, self.claims.is_held),
            circumstances=self._circumstances,
            status=self.status,
            watchdog=self.watchdog,
        )
        # `maintain` normally asks for each scan. Its own timer is for when that has stalled.
        self.inventory = Inventory(
            scanner, prober, settings.rescan_interval * 2, self._on_snapshot, self.clock
        )
        self.health = HealthMonitor(
            inventory=self.inventory,
            faults=Faults(self.gpus, self.inventory, self.sysfs, self.boot_id, self.clock),
            sysfs=self.sysfs,
            nvml=self.nvml,
            on_no_answer=prober.note_failure,
            overrides=settings.xid_overrides,
            interval=settings.base_interval,
            clock=self.clock,
        )

    def _wire_steps(self, settings: Settings) -> None:
        context = StepContext(
            settings=settings,
            changes=self.changes,
            inventory=self.inventory,
            nvml=self.nvml,
            tools=Tools(settings.data_dir / "driver"),
            host=self.host,
            sysfs=self.sysfs,
            proc=self.proc,
            api=self.api,
        )
        self.steps = [step(context) for step in STEPS]
        self.gpu_locks = Locks("GPU")
        self.undo = UndoRunner(
            steps=self.steps,
            changes=self.changes,
            gpu_locks=self.gpu_locks,
            nvml=self.nvml,
            on_change=self._rescan,
            clock=self.clock,
        )

    def start(self) -> None:
        """Read the configuration files, ask the kubelet, and begin to scan."""
        self.watchdog.start()
        for file in self._files:
            file.start()
        self.usage.start()
        self.inventory.start()

    def watched_paths(self) -> list[str]:
        return [*self._drivers.watched_paths(), *(str(file.path) for file in self._files)]

    def maintain(self) -> None:
        for file in self._files:
            file.wake()
        self.inventory.try_scan(1)
        self.gpus.flush()
        self.report_problems()

    def report_problems(self) -> None:
        snapshot, settings = self.inventory.snapshot, self.settings.current
        self.status.report("records", *self.gpus.problems())
        self.status.report("setup", *setup_problems(snapshot, settings, self.nvml.why_shared))

    def note_counters(self, server_keeps_them: bool) -> None:
        if server_keeps_them != self._server_keeps_counters:
            self._server_keeps_counters = server_keeps_them
            self._rescan()

    def _rescan(self) -> None:
        self.inventory.wake()

    def _on_stall(self) -> None:
        self.inventory.withhold_if_stalled()

    def _on_kubelet_answer(self) -> None:
        self._rescan()
        self._on_usage()

    def _check_health(self, address: str, checkup: Call) -> None:
        self.health.check(address, checkup)

    def _on_settings(self) -> None:
        self._drivers.configure(self._driver_settings(self.settings.current))
        self._rescan()

    def _circumstances(self) -> Circumstances:
        is_known, settings = self.settings.is_known, self.settings.current
        return Circumstances(
            device_plugin=settings if is_known else None,
            with_dra=settings.with_dra,
            server_keeps_counters=self._server_keeps_counters,
            holders=self.usage.holders,
        )

    def _driver_settings(self, settings: HostSettings) -> DriverSettings:
        return DriverSettings(
            settings.nvidia_driver_root,
            settings.container_driver_root,
            settings.nvidia_dev_root,
            settings.driver_library_path,
            settings.nvidia_cdi_hook_path,
            self._our_hook,
            settings.cdi_disable_hooks,
        )


def _connect(settings: DraSettings) -> "Api":
    from plugin.kube.api import Api, Throttle  # `nvidia-device-plugin` seldom needs it.

    return Api(settings.kubeconfig, Throttle(settings.kube_api_qps, settings.kube_api_burst))
