"""Creates and destroys MIG partitions. An instance or a mode that is not ours is only used."""

import logging
from contextlib import suppress
from typing import Any

import msgspec

from plugin.claims.journal import Journal, for_each_gpu
from plugin.claims.plan import Grant, Plan
from plugin.host.nvml.client import Nvml, NvmlError
from plugin.inventory.inventory import Inventory
from plugin.model.changes import Change, MigMode, Partition
from plugin.model.claim import ClaimRef
from plugin.model.errors import Busy, PluginError
from plugin.model.mig import Mig
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)


class Partitioner:
    kinds: tuple[type[Change], ...] = (MigMode, Partition)

    def __init__(self, journal: Journal, inventory: Inventory, nvml: Nvml) -> None:
        self._journal = journal
        self._inventory = inventory
        self._nvml = nvml

    def apply(self, plan: Plan, deadline: Deadline) -> None:
        grants = [grant for grant in plan.held if grant.placement and grant.dynamic]
        for_each_gpu(grants, lambda grant: self._ensure(grant, plan.claim.ref, deadline))
        for_each_gpu(grants, lambda grant: self._require_device(grant, deadline))

    def undo(self, address: str, change: MigMode | Partition, deadline: Deadline) -> None:
        if not self._journal.is_in_force(address, change):
            return
        with self._inventory.hands_off(address):
            if isinstance(change, Partition):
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
            self._inventory.settled_gpu(address, deadline.share(0.25))

    def _ensure(self, grant: Grant, claim: ClaimRef, deadline: Deadline) -> None:
        assert grant.placement
        address, journal = grant.address, self._journal
        ours = {c.key: c for c in journal.of(address) if journal.is_in_force(address, c)}
        mode, partition = ours.get(MigMode), ours.get(grant.placement)
        gpu = self._inventory.snapshot.gpu(address)
        listed = next((d for d in gpu.devices if d.name == grant.allocation.device), None)
        if gpu.reason or not listed:
            gpu.device(grant.allocation.device)  # Raises, with the reason.
        if listed and listed.exists and not gpu.pending:
            for change in filter(None, (mode, partition) if partition else ()):
                journal.join(address, change, claim)
            return

        with self._inventory.hands_off(address):
            layout = self._layout(address, deadline)
            found = layout.instance_at(grant.placement)
            if found and not (
                isinstance(partition, Partition) and partition.gi in (None, found.gi)
            ):
                return  # An administrator has just made it.
            if mode and layout.enabled:
                journal.join(address, mode, claim)
            elif not layout.enabled:
                if layout.pending and not mode:
                    raise Busy("someone has asked for MIG mode, which awaits a reset; reset it")
                intent = journal.begin(address, MigMode(), claim)
                self._set_mode(address, True, deadline)
                journal.finish(address, intent)
            change = journal.begin(address, Partition(placement=grant.placement), claim)
            placement = msgspec.to_builtins(grant.placement)
            gi = self._call("create_partition", address, deadline, placement=placement)
            journal.finish(address, change, gi=gi)

    def _require_device(self, grant: Grant, deadline: Deadline) -> None:
        self._inventory.settled_gpu(grant.address, deadline).device(grant.allocation.device)

    def _layout(self, address: str, deadline: Deadline) -> Mig:
        return msgspec.convert(self._call("mig_layout", address, deadline), Mig)

    def _set_mode(self, address: str, enabled: bool, deadline: Deadline) -> None:
        if why := self._call("set_mig_mode", address, deadline, enabled=enabled):
            raise Busy(f"MIG mode does not change: {why}; stop what has the GPU open, such as DCGM")

    def _call(self, call: str, address: str, deadline: Deadline, **arguments: object) -> Any:
        library = self._inventory.snapshot.require_driver().nvml_library
        try:
            return self._nvml.call(library, call, address, deadline, **arguments)
        except NvmlError as error:
            if error.kind == "busy":
                raise Busy(f"{error}; stop the process that uses it") from error
            raise
