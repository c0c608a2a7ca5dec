"""Wires the running daemon: the core, its background work, and the kubelet's two APIs."""

from functools import partial
from typing import NoReturn, Protocol

from plugin.claims.recovery import recover_without_dra
from plugin.config.settings import Settings
from plugin.daemon.control import ControlSocket
from plugin.daemon.core import Core
from plugin.daemon.gauges import export_gauges
from plugin.deviceplugin.advertiser import Advertiser
from plugin.deviceplugin.allocator import Allocator
from plugin.deviceplugin.responses import ResponseBuilder
from plugin.health.faults import forget_faults
from plugin.health.kernel_faults import follow_kernel_log, kernel_log_path
from plugin.health.watchers import Watchers
from plugin.host.events import HostEvents
from plugin.inventory.device_files import DeviceFileMaker
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.runtime.status import Status
from plugin.runtime.threads import Loop, in_parallel, spawn


class FrontEnd(Protocol):
    """One of the kubelet's two APIs."""

    def start(self) -> None: ...
    def wake(self) -> None:
        """There is a new snapshot. This must not block."""

    def maintain(self) -> None:
        """One of `watched_paths` may have changed, or some time has passed."""

    def watched_paths(self) -> list[str]: ...
    def ping(self) -> None: ...
    def stop(self) -> None: ...


class NodeDaemon:
    """Starts the parts in order, and passes each new snapshot and host event on to them."""

    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings = settings
        self._events = HostEvents()  # Before the first scan, so that no change is missed.
        self.core = core = Core(
            settings, status, on_snapshot=self._on_snapshot, on_usage=self._on_usage
        )
        self._device_files = DeviceFileMaker(
            partial(core.inventory.try_scan, 10), status, core.clock
        )
        self._watchers = Watchers(
            core.nvml, core.health, lambda: core.inventory.snapshot, self._is_in_use, core.clock
        )
        self._undo_loop = Loop("undo-retries", core.undo.retry_in_background)
        self._control = ControlSocket(core)
        self._front_ends: list[FrontEnd] = []
        export_gauges(core)

    def start_inventory(self) -> None:
        if not self._settings.monitors_health:
            forget_faults(self.core.gpus)
        self.core.start()

    def start_monitoring(self) -> None:
        """Call it after the first scan."""
        core = self.core
        self._device_files.start()
        if self._settings.monitors_health:
            path, bookmarks = kernel_log_path(core.host), self._settings.data_dir / "bookmarks"
            follow_kernel_log(path, bookmarks, core.boot_id, core.health, core.status)
            self._watchers.start()
            core.health.maintain()

    def start_serving(self) -> None:
        core, settings = self.core, self._settings
        self._front_ends.append(self._advertiser())
        if settings.with_dra:
            from plugin.daemon.dra import DraFrontEnd  # NVML works while this is imported.

            self._front_ends.append(DraFrontEnd(core, self._watchers.maintain))
        else:
            recover_without_dra(core.claims, core.changes, core.inventory.snapshot)
        for front_end in self._front_ends:
            front_end.start()
        self._undo_loop.start()
        spawn("host", self._follow_host)

    def ping(self) -> None:
        for front_end in self._front_ends:
            front_end.ping()

    def stop(self) -> None:
        in_parallel(lambda front_end: front_end.stop(), self._front_ends)

    def _advertiser(self) -> Advertiser:
        """It serves nothing until a GPU has the role `api: device-plugin`."""
        core = self.core
        return Advertiser(
            Allocator(core.inventory, core.usage, ResponseBuilder(core.edits)),
            self._settings,
            core.pod_resources,
            core.usage.invalidate,  # Another plugin may have granted GPUs until now.
            core.status,
            core.clock,
        )

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        self._device_files.on_snapshot(snapshot)
        self._watchers.maintain()
        self._undo_loop.wake()
        for front_end in self._front_ends:
            front_end.wake()

    def _on_usage(self) -> None:
        self._watchers.maintain()

    def _is_in_use(self, gpu: GpuSnapshot) -> bool:
        return self.core.usage.is_used(gpu) or self.core.claims.is_in_containers(gpu.address)

    def _follow_host(self) -> NoReturn:
        """Events only say that it is worth checking again, so a lost one costs one interval."""
        core = self.core
        while True:
            with core.watchdog.watch("the check of the watched folders and the sockets"):
                paths = [path for part in self._front_ends for path in part.watched_paths()]
                self._events.watch([*core.watched_paths(), *paths])
                core.maintain()
                for front_end in self._front_ends:
                    front_end.maintain()
                self._control.maintain()
            if self._settings.monitors_health:
                core.health.maintain()
            self._watchers.maintain()
            self._undo_loop.wake()
            self._events.wait(self._settings.rescan_interval)
