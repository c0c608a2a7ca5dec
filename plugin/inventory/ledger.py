"""What is remembered about each GPU across restarts and reboots."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from plugin.host.state import RecordFolder
from plugin.model.changes import AnyChange, MpsDaemon
from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.model.gpu import Facts
from plugin.model.roles import Role
from plugin.model.xids import Verdict
from plugin.runtime.status import Problem, Status

_PREFIXES = {DeviceType.GPU: "gpu-", DeviceType.VFIO: "gpu-vfio-"}


class GpuRecord(Struct, frozen=True, omit_defaults=True):
    names: dict[DeviceType, str] = {}
    """Pinned to the PCI address, because minors move after a rebind or a reboot."""
    facts: Facts | None = None
    role: Role | None = None
    """The role in force, which a GPU keeps for as long as it is in use."""
    changes: tuple[AnyChange, ...] = ()
    """In the order in which they were made."""
    verdict: Verdict | None = None
    lost_in_boot: str | None = None
    """Set if an earlier record was damaged in this boot, when it may have held a switch."""


class Ledger:
    def __init__(
        self, folder: Path, boot_id: str, copies: Mapping[str, GpuRecord], status: Status
    ) -> None:
        """`copies` stand in for records that are damaged or missing."""
        self._folder = RecordFolder(folder, GpuRecord, sync=True)
        self._status = status
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._unsaved: dict[str, str] = {}
        self._records, damaged = self._folder.load()
        replacements = {address: GpuRecord(lost_in_boot=boot_id) for address in damaged}
        for address, record in (replacements | dict(copies)).items():
            if address not in self._records:
                self._records[address] = record
                self._try_saving(address)
        for address, record in self._records.items():
            self.note(address, changes=tuple(_after_reboot(record.changes, boot_id)))
            if record.lost_in_boot != boot_id:
                self.note(address, lost_in_boot=None)

    def get(self, address: str) -> GpuRecord:
        return self._records.get(address) or GpuRecord()

    def records(self) -> dict[str, GpuRecord]:
        return dict(self._records)

    def commit(self, address: str, edit: Callable[[GpuRecord], GpuRecord]) -> None:
        """Record an intent. If this returns, it is on disk; if it raises, nothing has changed."""
        with self._locks[address]:
            record = edit(self.get(address))
            if record != self.get(address) or address in self._unsaved:
                self._folder.save(address, record)
                self._records[address] = record
                self._unsaved.pop(address, None)

    def amend(self, address: str, edit: Callable[[GpuRecord], GpuRecord]) -> None:
        """Record an observation. If the disk refuses it, it holds in memory until `flush`."""
        with self._locks[address]:
            before = self.get(address)
            if (record := edit(before)) != before:
                self._records[address] = record
                self._try_saving(address)

    def note(self, address: str, **fields: object) -> None:
        self.amend(address, lambda record: replace(record, **fields))

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def flush(self) -> None:
        """Save what could not be saved before, and report the state of the folder."""
        for address in list(self._unsaved):
            with self._locks[address]:
                self._try_saving(address)
        unsaved = (Problem("StateNotSaved", error) for error in list(self._unsaved.values()))
        self._status.report("ledger", *self._folder.problems(), *unsaved)

    def names(self) -> dict[str, tuple[str, DeviceType]]:
        records = list(self._records.items())
        return {n: (address, kind) for address, r in records for kind, n in r.names.items()}

    def free_name(self, kind: DeviceType, preferred: int) -> str:
        """The name with the preferred number, or the lowest free one if that is taken."""
        taken = self.names()
        names = (f"{_PREFIXES[kind]}{n}" for n in itertools.chain([preferred], itertools.count()))
        return next(name for name in names if name not in taken)

    def _try_saving(self, address: str) -> None:
        try:
            self._folder.save(address, self._records[address])
        except PluginError as error:
            self._unsaved[address] = str(error)
        else:
            self._unsaved.pop(address, None)


def _after_reboot(changes: Iterable[AnyChange], boot_id: str) -> Iterator[AnyChange]:
    """A reboot undoes every change, but leaves an MPS daemon's Deployment and files."""
    for change in changes:
        if change.boot_id == boot_id:
            yield change
        elif isinstance(change, MpsDaemon):
            yield replace(change, claims=())
