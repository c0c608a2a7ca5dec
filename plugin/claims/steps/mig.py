"""Creates and destroys MIG instances. An instance or a mode that is not ours is only used."""

import logging
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from plugin.claims.plan import ClaimPlan, PlannedDevice
from plugin.claims.step import Step, for_each_gpu
from plugin.host.nvml.client import NvmlError
from plugin.model.changes import HardwareChange, Owner
from plugin.model.errors import Busy, PluginError
from plugin.model.mig import Mig, Placement
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)


class MigModeOn(HardwareChange, frozen=True):
    """MIG mode was off, and we turned it on."""

    kind = "MigMode"
    enables_mig = True

    @property
    def undo_action(self) -> str:
        return "turn MIG mode off"


class MigInstance(HardwareChange, frozen=True):
    """We created a MIG instance."""

    kind = "Partition"

    placement: Placement
    gi: int | None = None

    @property
    def key(self) -> object:
        return self.placement

    @property
    def undo_action(self) -> str:
        return f"destroy the MIG instance at memory slice {self.placement.start}"

    @property
    def mig_placement(self) -> Placement:
        return self.placement

    def allows_other_claim(self, placement: Placement | None, *, shared: bool) -> bool:
        if placement is None or placement == self.placement:
            return shared
        return not placement.overlaps(self.placement)


class MigStep(Step):
    """Makes the MIG instances that a claim was given under dynamic MIG."""

    kinds = (MigModeOn, MigInstance)

    def is_needed(self, plan: ClaimPlan) -> bool:
        return any(device.dynamic for device in plan.held)

    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        devices = [device for device in plan.held if device.placement and device.dynamic]
        for_each_gpu(devices, lambda device: self._ensure(device, plan.owner, deadline))
        for_each_gpu(devices, lambda device: self._require_listed(device, deadline))

    def undo(self, address: str, change: MigModeOn | MigInstance, deadline: Deadline) -> None:
        if not self.changes.is_in_force(address, change):
            return
        with self.inventory.pause_queries(address, deadline):
            if isinstance(change, MigInstance):
                placement = msgspec.to_builtins(change.placement)
                self._call(
                    "destroy_partition", address, deadline, placement=placement, gi=change.gi
                )
            elif self._layout(address, deadline).instances:
                log.warning("someone else has MIG instances on %s; leaving the mode on", address)
            else:
                self._set_mode(address, False, deadline)
        # With the record gone, older facts would show a restart our change as someone else's.
        with suppress(PluginError):
            self.inventory.wait_for_gpu(address, deadline.share(0.25))

    def _ensure(self, device: PlannedDevice, owner: Owner, deadline: Deadline) -> None:
        assert device.placement
        address = device.address
        mode = self.changes.find_in_force(address, MigModeOn)
        instance = self.changes.find_in_force(address, MigInstance, device.placement)
        gpu = self.inventory.snapshot.gpu(address)
        listed = gpu.find_device(device.name)
        if listed is None or not gpu.availability.is_usable:
            listed = gpu.require_device(device.name)
        if listed.exists and not gpu.awaits_nvml:
            if instance and mode:
                self.changes.join(mode, owner, address)
            if instance:
                self.changes.join(instance, owner, address)
            return

        with self.inventory.pause_queries(address, deadline):
            layout = self._layout(address, deadline)
            found = layout.instance_at(device.placement)
            if found and not (instance and instance.gi in (None, found.gi)):
                return  # An administrator has just made it.
            if mode and layout.enabled:
                self.changes.join(mode, owner, address)
            elif not layout.enabled:
                if layout.pending and not mode:
                    raise Busy("someone has asked for MIG mode, which awaits a reset; reset it")
                self.changes.begin(MigModeOn(), owner, address)
                self._set_mode(address, True, deadline)
                self.changes.finish(MigModeOn(), address)
            change = MigInstance(placement=device.placement)
            self.changes.begin(change, owner, address)
            placement = msgspec.to_builtins(device.placement)
            gi = self._call("create_partition", address, deadline, placement=placement)
            self.changes.finish(replace(change, gi=gi), address)

    def _require_listed(self, device: PlannedDevice, deadline: Deadline) -> None:
        self.inventory.wait_for_gpu(device.address, deadline).require_device(device.name)

    def _layout(self, address: str, deadline: Deadline) -> Mig:
        return msgspec.convert(self._call("mig_layout", address, deadline), Mig)

    def _set_mode(self, address: str, enabled: bool, deadline: Deadline) -> None:
        if why := self._call("set_mig_mode", address, deadline, enabled=enabled):
            raise Busy(f"MIG mode does not change: {why}; stop what has the GPU open, such as DCGM")

    def _call(self, call: str, address: str, deadline: Deadline, **arguments: object) -> Any:
        try:
            return self.call_nvml(call, address, deadline, **arguments)
        except NvmlError as error:
            if error.kind == "busy":
                raise Busy(f"{error}; stop the process that uses it") from error
            raise
