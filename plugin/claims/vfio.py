"""Switches a GPU to VFIO and back. A pre-bound GPU never comes here."""

import errno
import logging
import os
from collections.abc import Callable

import msgspec

from cdi.root import Root
from plugin.claims.journal import Journal, for_each_gpu
from plugin.claims.plan import Grant, Plan
from plugin.host import persistence
from plugin.host.binder import Binder
from plugin.host.driver import Driver
from plugin.host.modules import VfioModules
from plugin.host.nvml.client import Nvml
from plugin.host.proc import FileId, Holder, Proc, file_id
from plugin.host.sysfs import Sysfs
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import Gpu
from plugin.model.changes import Change, Move, Switch
from plugin.model.errors import Busy, PluginError
from plugin.model.gpu import NVIDIA_DRIVER, Facts
from plugin.runtime.timing import Deadline, retry

log = logging.getLogger(__name__)


class Vfio:
    kinds: tuple[type[Change], ...] = (Switch,)

    def __init__(
        self,
        *,
        journal: Journal,
        inventory: Inventory,
        host: Root,
        sysfs: Sysfs,
        proc: Proc,
        nvml: Nvml,
        binder: Callable[[str, Deadline], Binder],
    ) -> None:
        self._journal = journal
        self._inventory = inventory
        self._host = host
        self._sysfs = sysfs
        self._proc = proc
        self._nvml = nvml
        self._modules = VfioModules(host, sysfs)
        self._binder = binder

    def apply(self, plan: Plan, deadline: Deadline) -> None:
        """All of the plan's GPUs are checked before any is moved."""
        grants = [g for g in plan.switched if not self._journal.find(g.address, Switch)]
        if not grants:
            return
        snapshot = self._inventory.snapshot
        for grant in grants:
            snapshot.gpu(grant.address).device(grant.allocation.device)
        gpus, driver = snapshot.gpus, snapshot.require_driver()
        switches: dict[str, Switch] = {}

        def survey(grant: Grant) -> None:
            switches[grant.address] = self._survey(gpus[grant.address], driver, deadline)

        def quiesce(grant: Grant) -> None:
            self._journal.begin(grant.address, switches[grant.address], plan.claim.ref)
            self._inventory.refresh()  # From here on, it does not ask NVML about this GPU.
            self._quiesce(gpus[grant.address], driver, switches[grant.address], deadline)

        def configure(grant: Grant) -> None:
            with self._nvml.kept_closed(grant.address, deadline):
                self._configure(gpus[grant.address], driver, switches[grant.address], deadline)
            self._journal.finish(grant.address, switches[grant.address])

        for stage in (survey, quiesce, configure):
            for_each_gpu(grants, stage)

    def _survey(self, gpu: Gpu, driver: Driver, deadline: Deadline) -> Switch:
        """Check that the GPU can be switched, and say what that takes. No GPU is changed."""
        address = gpu.address
        if gpu.role.passthrough != "on-demand":
            raise PluginError(
                "it may not be switched to VFIO; set `passthrough: on-demand` for it, or ask for "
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
        self._nvml.let_go(address, deadline.share(0.25))
        holders = self._host_users(gpu, driver)
        _refuse([holder for holder in holders if holder.name != persistence.DAEMON])

        answer = self._nvml.call(driver.nvml_library, "describe", address, deadline)
        facts = msgspec.convert(answer, Facts)
        if facts.mig.enabled:
            raise PluginError("it is in MIG mode; delete its instances and turn the mode off")
        if not facts.persistence:
            _refuse(holders)

        # The GPU goes last and comes back first: its other functions depend on it for power.
        found = {
            f.address: f.driver for f in gpu.neighbours if f.on_card and f.in_host_use and f.driver
        }
        moves = tuple(
            Move(
                function,
                was,
                binder.override(function),
                self._modules.driver_for(function, deadline),
            )
            for function, was in (found | {address: NVIDIA_DRIVER}).items()
        )
        return Switch(
            moves=moves,
            persistence=facts.persistence,
            legacy_persistence=facts.persistence and not holders,
        )

    def _quiesce(self, gpu: Gpu, driver: Driver, switch: Switch, deadline: Deadline) -> None:
        """The first half of a recorded switch: end persistence mode, which holds the GPU."""
        if switch.persistence:
            library = driver.nvml_library
            self._nvml.call(library, "set_persistence", gpu.address, deadline, enabled=False)

    def _configure(self, gpu: Gpu, driver: Driver, switch: Switch, deadline: Deadline) -> None:
        """The second half. After a failure in either, `undo` cleans up."""
        binder = self._binder(gpu.address, deadline)
        for move in switch.moves:
            log.info("moving %s from %s to %s", move.address, move.driver, move.target)
            binder.set_override(move.address, move.target)  # First, so no other driver takes it.
            # At the last moment: some drivers never finish an unbind that began with a holder.
            retry(lambda: _refuse(self._host_users(gpu, driver)), deadline.share(0.5))
            binder.unbind(move.address, move.driver)
            self._bind(binder, move.address, move.target)

    def undo(self, address: str, switch: Switch, deadline: Deadline) -> None:
        """Restore what the switch recorded, from whichever step it or an earlier undo reached."""
        binder = self._binder(address, deadline)
        binder.require_idle()  # Until then, sysfs does not tell the truth.
        if any(self._sysfs.binding(move.address).driver == move.target for move in switch.moves):
            self._require_vm_gone(address)
        for move in reversed(switch.moves):
            self._move_back(binder, move)
        if switch.persistence and self._sysfs.binding(address).driver == NVIDIA_DRIVER:
            library = self._inventory.snapshot.require_driver().nvml_library
            legacy = switch.legacy_persistence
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
        interim, final = move.override and move.driver, move.override
        if override not in (move.target, interim, final):
            interim = final = override  # Someone else's, which stays.
        # If its module has been unloaded, the kernel binds the function when that returns.
        returns = interim in (None, move.driver) and self._sysfs.has_driver(move.driver)
        if current != move.driver and returns:
            if override != interim:
                binder.set_override(address, override := interim)
            self._bind(binder, address, move.driver)
        if override != final:
            binder.set_override(address, final)
        log.info("%s is back on %s", address, self._sysfs.binding(address).driver or "no driver")

    def _bind(self, binder: Binder, address: str, driver: str) -> None:
        """Loading a module takes any unbound function that it matches, so it may be there."""
        if self._sysfs.binding(address).driver != driver:
            binder.bind(address, driver)

    def _host_users(self, gpu: Gpu, driver: Driver) -> list[Holder]:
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
            _refuse(self._proc.holders(files))
        try:  # A device's descriptor has no path, but keeps its group from being opened again.
            os.close(os.open(group, os.O_RDONLY))
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Busy("a process still uses its VFIO device; stop that VM") from error


def _refuse(holders: list[Holder]) -> None:
    if holders:
        more = f", and {len(holders) - 5} more" if len(holders) > 5 else ""
        raise Busy(f"{', '.join(map(str, holders[:5]))}{more}; stop it and we will try again")
