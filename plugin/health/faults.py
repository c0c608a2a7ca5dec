"""Records each GPU's fault, so that the next scan withdraws the GPU or offers it again."""

import logging
import math
from collections.abc import Callable

from msgspec.structs import replace

from plugin.host.sysfs import Sysfs
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import GpuSnapshot
from plugin.model.errors import PluginError
from plugin.model.fault import Fault
from plugin.model.gpu import parse_address
from plugin.model.xids import Action, Checkup
from plugin.runtime.timing import Clock, timestamp
from plugin.state.codec import StoredGpu
from plugin.state.gpus import GpuStore

log = logging.getLogger(__name__)

FATAL_ERRORS = {"lost": Action.REBOOT, "reset": Action.RESET}
"""What a GPU needs, by the kind of an NvmlError."""
SCAN_SECONDS = 10.0


class Faults:
    """Sets, updates and clears faults. Each change is in the snapshot when its call returns."""

    def __init__(
        self, store: GpuStore, inventory: Inventory, sysfs: Sysfs, boot_id: str, uptime: Clock
    ) -> None:
        self._store = store
        self._inventory = inventory
        self._sysfs = sysfs
        self._boot_id = boot_id
        self._uptime = uptime

    def of(self, gpu: GpuSnapshot) -> Fault | None:
        """The fault as it is now, which may be newer than the snapshot's."""
        return self._store.get(gpu.address).fault

    def add(
        self, gpu: GpuSnapshot, xid: int | None, action: Action, *, clears_on_probe: bool
    ) -> bool:
        """Returns whether that was news."""
        new = Fault(
            xid,
            action,
            timestamp(),
            self._boot_id,
            self._sysfs.binding(gpu.address).serial,
            clears_on_probe=clears_on_probe,
            uptime=math.ceil(self._uptime()) if gpu.facts and gpu.facts.persistence else None,
        )
        return self._amend(gpu, lambda last: last.joined(new) if last else new)

    def replace(self, gpu: GpuSnapshot, old: Fault, new: Fault | None) -> None:
        """Does nothing if a further fault has come since `old` was read."""
        self._amend(gpu, lambda last: new if last is old else last)

    def note_passed_probe(self, gpu: GpuSnapshot, fault: Fault, checkup: Checkup) -> None:
        rebound = fault.predates(self._boot_id, gpu.binding.serial)
        self.replace(gpu, fault, fault.after(checkup, self._uptime(), rebound=rebound))

    def is_still_bound(self, gpu: GpuSnapshot) -> bool:
        """False if an error of NVML's may only mean that someone is taking the GPU away."""
        if any(change.unbinds_gpu for change in self._store.get(gpu.address).changes):
            return False
        return self._sysfs.binding(gpu.address) == gpu.binding

    def _amend(self, gpu: GpuSnapshot, edit: Callable[[Fault | None], Fault | None]) -> bool:
        changed = False

        def apply(stored: StoredGpu) -> StoredGpu:
            nonlocal changed
            fault = edit(stored.fault)
            changed = fault != stored.fault
            if changed and fault is None:
                log.info("%s has recovered", gpu)
            return replace(stored, fault=fault)

        self._store.amend(gpu.address, apply)
        if changed:
            self._inventory.try_scan(SCAN_SECONDS)
        return changed


def clear_faults(store: GpuStore, names: list[str]) -> list[str]:
    """`gpu-dra health clear`, for these GPUs or else for all. Returns the addresses cleared."""
    gpus = store.all()
    wanted: set[str] = set()
    for name in names:
        spelling = parse_address(name) or name.lower()
        found = {address for address, gpu in gpus.items() if spelling in _spellings(address, gpu)}
        if not found:
            raise PluginError(f"this node has no GPU {name!r}; see `gpu-dra devices`")
        wanted |= found
    cleared = sorted(address for address in wanted or gpus if gpus[address].fault)
    for address in cleared:
        store.commit(address, lambda gpu: replace(gpu, fault=None))
        log.info("the fault of %s was cleared by hand", address)
    return cleared


def forget_faults(store: GpuStore) -> None:
    """For a start with health monitoring off, after which nothing would ever clear them."""
    for address in store.all():
        store.update(address, fault=None)


def _spellings(address: str, gpu: StoredGpu) -> list[str]:
    uuids = [gpu.facts.uuid.lower()] if gpu.facts else []
    return [address, *gpu.names.values(), *uuids]
