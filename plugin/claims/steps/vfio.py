"""Rebinds a GPU to VFIO on demand, and back. A pre-bound GPU never comes here."""

import errno
import logging
import os

import msgspec

from plugin.claims.plan import ClaimPlan, PlannedDevice
from plugin.claims.step import Step, StepContext, for_each_gpu
from plugin.host import persistence
from plugin.host.binder import Binder
from plugin.host.children import StillRunning
from plugin.host.driver import Driver
from plugin.host.modules import VfioModules
from plugin.host.proc import FileId, Holder, file_id
from plugin.inventory.snapshot import GpuSnapshot
from plugin.model.changes import HardwareChange
from plugin.model.device import DeviceType
from plugin.model.errors import Busy, PluginError
from plugin.model.gpu import NVIDIA_DRIVER, Facts
from plugin.model.mig import Placement
from plugin.runtime.timing import Deadline, retry

log = logging.getLogger(__name__)


class Move(msgspec.Struct, frozen=True):
    """One PCI function: where it was found, and where we take it."""

    address: str
    driver: str
    override: str | None
    target: str


class VfioRebind(HardwareChange, frozen=True):
    """The GPU, with the other functions of its card, was moved to VFIO."""

    kind = "Switch"
    unbinds_gpu = True

    moves: tuple[Move, ...]
    persistence: bool
    """Whether persistence mode was on."""
    legacy_persistence: bool = False
    """Whether that was by the kernel's flag, and not through nvidia-persistenced."""

    @property
    def undo_action(self) -> str:
        binds = ", ".join(f"{move.address} to {move.driver}" for move in reversed(self.moves))
        return f"bind {binds}, and turn persistence on" if self.persistence else f"bind {binds}"

    def allows_other_claim(self, placement: Placement | None, *, shared: bool) -> bool:
        return False


class VfioStep(Step):
    """Moves a GPU from nvidia to VFIO for the life of a claim."""

    kinds = (VfioRebind,)

    def __init__(self, context: StepContext) -> None:
        super().__init__(context)
        self._host = context.host
        self._sysfs = context.sysfs
        self._proc = context.proc
        self._nvml = context.nvml
        self._modules = VfioModules(context.host, context.sysfs)

    def is_needed(self, plan: ClaimPlan) -> bool:
        return bool(_on_demand(plan))

    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        """All of the plan's GPUs are checked before any is moved."""
        devices = [d for d in _on_demand(plan) if not self.changes.find(d.address, VfioRebind)]
        if not devices:
            return
        snapshot = self.inventory.snapshot
        for device in devices:
            snapshot.gpu(device.address).require_device(device.name)
        gpus, driver = snapshot.gpus, snapshot.require_driver()
        rebinds: dict[str, VfioRebind] = {}

        def survey(device: PlannedDevice) -> None:
            rebinds[device.address] = self._survey(gpus[device.address], driver, deadline)

        def quiesce(device: PlannedDevice) -> None:
            self.changes.begin(rebinds[device.address], plan.owner, device.address)
            self.inventory.scan(deadline)  # From here on, it does not ask NVML about this GPU.
            if rebinds[device.address].persistence:  # That mode holds the GPU open.
                self.call_nvml("set_persistence", device.address, deadline, enabled=False)

        def configure(device: PlannedDevice) -> None:
            with self._nvml.kept_closed(device.address, deadline):
                self._configure(gpus[device.address], driver, rebinds[device.address], deadline)
            self.changes.finish(rebinds[device.address], device.address)

        for stage in (survey, quiesce, configure):
            for_each_gpu(devices, stage)

    def is_cheap_to_retry(self, error: Exception) -> bool:
        """Checking again for the end of a VM, or of a hang, costs nothing."""
        return isinstance(error, Busy | StillRunning)

    def _binder(self, address: str, deadline: Deadline) -> Binder:
        settings = self.context.settings
        markers = settings.data_dir / "writes"
        return Binder(self._sysfs.root, markers, settings.rebind_timeout, address, deadline)

    def _survey(self, gpu: GpuSnapshot, driver: Driver, deadline: Deadline) -> VfioRebind:
        """Check that the GPU can be rebound, and say what that takes. No GPU is changed."""
        address = gpu.address
        if gpu.role.passthrough != "on-demand":
            raise PluginError(
                "it may not be rebound to VFIO; set `passthrough: on-demand` for it, or ask for "
                "a device with passthroughCapable"
            )
        if gpu.obstacle:
            raise PluginError(f"it cannot be passed through: {gpu.obstacle}")
        if count := self._sysfs.virtual_functions(address):
            raise PluginError(f"it has {count} SR-IOV virtual functions; set sriov_numvfs to 0")
        if self._sysfs.has_kernel_display(address):
            raise PluginError("nvidia_drm holds it; load that module with modeset=0, or not at all")
        binder = self._binder(address, deadline)
        binder.require_idle()
        self._nvml.close_gpu(address, deadline.share(0.25))
        holders = self._host_users(gpu, driver)
        _require_no_holders([holder for holder in holders if holder.name != persistence.DAEMON])

        facts = msgspec.convert(self.call_nvml("describe", address, deadline), Facts)
        if facts.mig.enabled:
            raise PluginError("it is in MIG mode; delete its instances and turn the mode off")
        if not facts.persistence:
            _require_no_holders(holders)

        # The GPU goes last and comes back first: its other functions depend on it for power.
        found = {
            f.address: f.driver for f in gpu.neighbours if f.on_card and f.in_host_use and f.driver
        }
        moves = []
        for function, old_driver in (found | {address: NVIDIA_DRIVER}).items():
            override = binder.override(function)
            target = self._modules.driver_for(function, deadline)
            moves.append(Move(function, old_driver, override, target))
        return VfioRebind(
            moves=tuple(moves),
            persistence=facts.persistence,
            legacy_persistence=facts.persistence and not holders,
        )

    def _configure(
        self, gpu: GpuSnapshot, driver: Driver, rebind: VfioRebind, deadline: Deadline
    ) -> None:
        """Carry out a recorded rebind. After a failure, `undo` cleans up."""
        binder = self._binder(gpu.address, deadline)
        for move in rebind.moves:
            log.info("moving %s from %s to %s", move.address, move.driver, move.target)
            binder.set_override(move.address, move.target)  # First, so no other driver takes it.
            # At the last moment: some drivers never finish an unbind that began with a holder.
            retry(lambda: _require_no_holders(self._host_users(gpu, driver)), deadline.share(0.5))
            binder.unbind(move.address, move.driver)
            self._bind(binder, move.address, move.target)

    def undo(self, address: str, rebind: VfioRebind, deadline: Deadline) -> None:
        """Restore what was recorded, from whichever step it or an earlier undo reached."""
        binder = self._binder(address, deadline)
        binder.require_idle()  # Until then, sysfs does not tell the truth.
        if any(self._sysfs.binding(move.address).driver == move.target for move in rebind.moves):
            self._require_vm_gone(address)
        for move in reversed(rebind.moves):
            self._move_back(binder, move)
        if rebind.persistence and self._sysfs.binding(address).driver == NVIDIA_DRIVER:
            library = self.inventory.snapshot.require_driver().nvml_library
            legacy = rebind.legacy_persistence
            persistence.restore(self._nvml, library, address, deadline, legacy=legacy)

    def _move_back(self, binder: Binder, move: Move) -> None:
        address = move.address
        if not self._sysfs.has_function(address):
            return
        current, override = self._sysfs.binding(address).driver, binder.override(address)
        if current not in (None, move.driver, move.target):
            log.warning("someone else has bound %s to %s; leaving it so", address, current)
            return
        if current == move.target:
            binder.unbind(address, move.target)
        # An override that named a third driver would block the way back, so it is restored last.
        interim = move.driver if move.override else None
        final = move.override
        if override not in (move.target, interim, final):
            interim = final = override  # Someone else's, which stays.
        # If its module has been unloaded, the kernel binds the function when that returns.
        returns = interim in (None, move.driver) and self._sysfs.has_driver(move.driver)
        if current != move.driver and returns:
            if override != interim:
                override = interim
                binder.set_override(address, override)
            self._bind(binder, address, move.driver)
        if override != final:
            binder.set_override(address, final)
        log.info("%s is back on %s", address, self._sysfs.binding(address).driver or "no driver")

    def _bind(self, binder: Binder, address: str, driver: str) -> None:
        """Loading a module takes any unbound function that it matches, so it may be there."""
        if self._sysfs.binding(address).driver != driver:
            binder.bind(address, driver)

    def _host_users(self, gpu: GpuSnapshot, driver: Driver) -> list[Holder]:
        assert gpu.facts
        path = f"/dev/nvidia{gpu.facts.minor}"
        if (node := file_id(driver.dev_root.in_view(path))) is None:
            raise PluginError(f"{driver.dev_root.on_host(path)} is missing; set --nvidia-dev-root")
        functions = [gpu.address, *(f.address for f in gpu.neighbours if f.on_card)]
        others = (number for f in functions for number in self._sysfs.device_numbers(f))
        return self._proc.holders({node, *others})

    def _require_vm_gone(self, address: str) -> None:
        """An unbind would ask the VM to give the GPU up, and hang until it does."""
        group = self._host.in_view(f"/dev/vfio/{self._sysfs.iommu_group(address)}")
        cdev = self._host.in_view(f"/dev/vfio/devices/{self._sysfs.vfio_cdev(address)}")
        files: set[FileId] = set(filter(None, map(file_id, (group, cdev))))
        if self._proc.sees_host():
            _require_no_holders(self._proc.holders(files))
        try:  # A device's descriptor has no path, but keeps its group from being opened again.
            os.close(os.open(group, os.O_RDONLY))
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Busy("a process still uses its VFIO device; stop that VM") from error


def _on_demand(plan: ClaimPlan) -> list[PlannedDevice]:
    return [d for d in plan.held if d.is_passthrough and d.type != DeviceType.VFIO]


def _require_no_holders(holders: list[Holder]) -> None:
    if holders:
        more = f", and {len(holders) - 5} more" if len(holders) > 5 else ""
        raise Busy(f"{', '.join(map(str, holders[:5]))}{more}; stop it and we will try again")
