"""Each GPU's list of our changes: who uses them, and how far they have got."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from plugin.host.sysfs import Sysfs
from plugin.model.changes import HardwareChange, Owner
from plugin.model.errors import Busy
from plugin.state.codec import StoredGpu
from plugin.state.gpus import Edit, GpuStore

C = TypeVar("C", bound=HardwareChange)


class ChangeLog:
    """Steps `begin` a change before they touch hardware, and `finish` it afterwards.

    A change that spans GPUs is given all their addresses, and is in the list of each. It covers
    one set of GPUs: no other owner can begin it on further ones.
    """

    def __init__(self, store: GpuStore, sysfs: Sysfs, boot_id: str) -> None:
        self._store = store
        self._sysfs = sysfs
        self._boot_id = boot_id

    def on(self, address: str) -> tuple[HardwareChange, ...]:
        return self._store.get(address).changes

    def all(self) -> list[tuple[str, HardwareChange]]:
        gpus = self._store.all().items()
        return [(address, change) for address, gpu in gpus for change in gpu.changes]

    def find(self, address: str, kind: type[C], key: object = None) -> C | None:
        found = (c for c in self.on(address) if isinstance(c, kind) and c.key == key)
        return next(found, None)

    def find_in_force(self, address: str, kind: type[C], key: object = None) -> C | None:
        change = self.find(address, kind, key)
        return change if change and self.is_in_force(address, change) else None

    def entries_of(self, address: str, change: HardwareChange) -> dict[str, HardwareChange]:
        """The change as each of its GPUs has it now, by address. Empty once it is undone."""
        entries = self.all() if change.spans_gpus else [(address, c) for c in self.on(address)]
        return {where: entry for where, entry in entries if entry.identity == change.identity}

    def owner_ids(self) -> set[str]:
        return {owner.id for _, change in self.all() for owner in change.owners}

    @property
    def is_saved(self) -> bool:
        """Whether a restart would know all that we do."""
        return self._store.is_saved

    def is_in_force(self, address: str, change: HardwareChange) -> bool:
        """False once the driver has released the GPU, and with it what we set."""
        return change.serial == self._sysfs.binding(address).serial

    def begin(self, change: HardwareChange, owner: Owner, *addresses: str) -> None:
        """Sync the intent to disk. It takes the place, and the owners, of one with the same key."""

        for other, entry in self.entries_of(addresses[0], change).items():
            if other not in addresses and not entry.is_owned_by(owner.id):
                raise Busy(f"the change {change.kind} {change.key} is still in force on {other}")
        for address in addresses:
            serial = self._sysfs.binding(address).serial
            intent = replace(change, boot_id=self._boot_id, serial=serial)
            self._store.commit(address, _editor(change, partial(_with_owner, intent, owner)))

    def join(self, change: HardwareChange, owner: Owner, *addresses: str) -> None:
        """Become one of the owners of a change that is in force."""
        self.begin(replace(change, undo_error=""), owner, *addresses)

    def finish(self, change: HardwareChange, *addresses: str) -> None:
        """Mark it done. Its own fields may have gained what became known by making it."""

        def edit(last: HardwareChange | None) -> HardwareChange | None:
            if last is None:
                return None
            return replace(
                change, boot_id=last.boot_id, serial=last.serial, owners=last.owners, done=True
            )

        for address in addresses:
            self._store.commit(address, _editor(change, edit))

    def release(self, owner_id: str) -> list[str]:
        """End an owner's use of all its changes, and return the GPUs that they are on."""
        addresses = sorted({a for a, change in self.all() if change.is_owned_by(owner_id)})
        for address in addresses:
            self.release_on(address, owner_id)
        return addresses

    def release_on(self, address: str, owner_id: str) -> None:
        """All in one write, or a change could be undone while another still depends on it."""

        def leave(change: HardwareChange) -> HardwareChange:
            return replace(change, owners=tuple(o for o in change.owners if o.id != owner_id))

        self._store.amend(address, lambda gpu: replace(gpu, changes=tuple(map(leave, gpu.changes))))

    def mark_undo_failed(self, address: str, change: HardwareChange, why: str) -> None:
        """This withdraws the GPU. A change that has owners, or is undone by now, is left alone."""

        def edit(last: HardwareChange | None) -> HardwareChange | None:
            return replace(last, undo_error=why) if last and last.awaits_undo else last

        self._store.amend(address, _editor(change, edit))

    def forget(self, address: str, change: HardwareChange) -> None:
        """Remove a change that is undone, unless adoption has meanwhile given it an owner."""
        edit = _editor(change, lambda last: last if last and last.owners else None)
        self._store.amend(address, edit)

    def copies_for(self, addresses: Iterable[str], owner: Owner) -> dict[str, StoredGpu]:
        """Each GPU's record as far as it concerns one owner."""
        return {address: self._copy_for(address, owner) for address in sorted(addresses)}

    def _copy_for(self, address: str, owner: Owner) -> StoredGpu:
        gpu = self._store.get(address)
        own = (replace(c, owners=(owner,)) for c in gpu.changes if c.is_owned_by(owner.id))
        return replace(gpu, changes=tuple(own), fault=None, unknown_leftovers=())


def _with_owner(
    change: HardwareChange, owner: Owner, last: HardwareChange | None
) -> HardwareChange:
    earlier = last.owners if last else ()
    return replace(change, owners=tuple(dict.fromkeys((*earlier, owner))))


def _editor(
    change: HardwareChange, edit: Callable[[HardwareChange | None], HardwareChange | None]
) -> Edit:
    """Applies `edit` to a GPU's entry for the change. None stands for no entry, in and out."""

    def apply(gpu: StoredGpu) -> StoredGpu:
        entries: dict[object, HardwareChange | None] = {c.identity: c for c in gpu.changes}
        entries[change.identity] = edit(entries.get(change.identity))
        return replace(gpu, changes=tuple(filter(None, entries.values())))

    return apply
