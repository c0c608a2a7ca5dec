"""What is remembered about each GPU, in memory and on disk."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from plugin.model.changes import HardwareChange, UnknownChange
from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem
from plugin.state.codec import GpuCodec, StoredGpu
from plugin.state.folder import RecordFolder
from plugin.state.format import GpuRecord

RECORDS = "gpus"
BACKUPS = "later-changes"
_PREFIXES = {DeviceType.GPU: "gpu-", DeviceType.VFIO: "gpu-vfio-"}

Edit = Callable[[StoredGpu], StoredGpu]


class GpuStore:
    """One synced record for each PCI address.

    The first release drops `later_changes` when it rewrites a record. So that a rollback loses
    nothing, they are also kept in a folder of which it does not know.
    """

    def __init__(
        self, data_dir: Path, codec: GpuCodec, boot_id: str, copies: Mapping[str, StoredGpu]
    ) -> None:
        """`copies` stand in for records that are damaged or missing."""
        self._codec = codec
        self._folder = RecordFolder(data_dir / RECORDS, GpuRecord, sync=True)
        self._backups = RecordFolder(data_dir / BACKUPS, GpuRecord, sync=True)
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._unsaved: dict[str, str] = {}
        """The error of each record that the disk has refused."""

        on_disk, damaged = self._folder.load_as(codec.decode)
        backups = self._backups.load_as(codec.decode)[0]
        self._backed_up = set(backups)
        stand_ins = {address: StoredGpu(lost_in_boot=boot_id) for address in damaged}
        self._gpus = stand_ins | dict(copies) | on_disk
        for address in self._gpus.keys() | backups.keys():
            gpu = self.get(address)
            if address in backups and not codec.encode(gpu).later_changes:
                gpu = replace(gpu, changes=gpu.changes + backups[address].changes)
            self._gpus[address] = gpu = _in_boot(gpu, boot_id)
            if gpu != on_disk.get(address):
                self._try_saving(address)

    def get(self, address: str) -> StoredGpu:
        return self._gpus.get(address) or StoredGpu()

    def all(self) -> dict[str, StoredGpu]:
        return dict(self._gpus)

    def commit(self, address: str, edit: Edit) -> None:
        """Record an intent. If this returns, it is on disk; if it raises, nothing has changed."""
        with self._locks[address]:
            gpu = edit(self.get(address))
            if gpu != self.get(address) or address in self._unsaved:
                self._save(address, gpu)
                self._gpus[address] = gpu

    def amend(self, address: str, edit: Edit) -> None:
        """Record an observation. If the disk refuses it, it holds in memory until `flush`."""
        with self._locks[address]:
            before = self.get(address)
            if (gpu := edit(before)) != before:
                self._gpus[address] = gpu
                self._try_saving(address)

    def update(self, address: str, **fields: object) -> None:
        """`amend` with new values for these fields."""
        self.amend(address, lambda gpu: replace(gpu, **fields))

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def flush(self) -> None:
        """Save what could not be saved before."""
        for address in list(self._unsaved):
            with self._locks[address]:
                self._try_saving(address)

    def problems(self) -> Iterator[Problem]:
        yield from self._folder.problems()
        yield from self._backups.problems()
        for error in list(self._unsaved.values()):
            yield Problem("StateNotSaved", error)
        for address, gpu in self.all().items():
            for change in (*gpu.changes, *gpu.unknown_leftovers):
                if isinstance(change, UnknownChange):
                    yield Problem(
                        "UnknownChange",
                        f"{address} has a change of the kind {change.stored_kind!r}, which this "
                        "release cannot undo; it is kept for the release that made it",
                    )

    def names(self) -> dict[str, tuple[str, DeviceType]]:
        """The address and type behind each name that was ever given out."""
        return {
            name: (address, kind)
            for address, gpu in self.all().items()
            for kind, name in gpu.names.items()
        }

    def free_name(self, kind: DeviceType, preferred: int) -> str:
        """The name with the preferred number, or the lowest free one if that is taken."""
        taken = self.names()
        names = (f"{_PREFIXES[kind]}{n}" for n in itertools.chain([preferred], itertools.count()))
        return next(name for name in names if name not in taken)

    def _save(self, address: str, gpu: StoredGpu) -> None:
        """The backup comes first. It is read only if the record has no later changes itself."""
        record = self._codec.encode(gpu)
        if record.later_changes:
            self._backed_up.add(address)
            self._backups.save(address, GpuRecord(later_changes=record.later_changes))
        elif address in self._backed_up:
            self._backups.delete(address)
            self._backed_up.remove(address)
        self._folder.save(address, record)
        self._unsaved.pop(address, None)

    def _try_saving(self, address: str) -> None:
        try:
            self._save(address, self._gpus[address])
        except PluginError as error:
            self._unsaved[address] = str(error)


def _in_boot(gpu: StoredGpu, boot_id: str) -> StoredGpu:
    """A reboot ends every owner's use, and by itself undoes most kinds of change."""
    changes: list[HardwareChange] = []
    leftovers: list[UnknownChange] = []
    for change in gpu.changes:
        if change.boot_id == boot_id:
            changes.append(change)
        elif isinstance(change, UnknownChange):
            leftovers.append(change)
        elif change.outlives_boot:
            changes.append(replace(change, owners=()))
    return replace(
        gpu,
        changes=tuple(changes),
        unknown_leftovers=tuple(leftovers),
        lost_in_boot=boot_id if gpu.lost_in_boot == boot_id else None,
    )
