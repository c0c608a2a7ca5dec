"""Each GPU's list of our changes: who uses them, and how far they have got."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from plugin.claims.plan import Grant, Plan
from plugin.host.children import StillRunning
from plugin.host.sysfs import Sysfs
from plugin.inventory.ledger import GpuRecord, Ledger
from plugin.model.changes import AnyChange, Change
from plugin.model.claim import ClaimRef
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.runtime.threads import in_parallel
from plugin.runtime.timing import Deadline

C = TypeVar("C", bound=Change)


class Step(Protocol):
    """One kind of work on hardware. The caller holds the locks of the GPUs concerned."""

    kinds: tuple[type[Change], ...]
    """In the order in which they stand on each other."""

    def apply(self, plan: Plan, deadline: Deadline) -> None:
        """Record, and then make, whatever the plan needs of this kind and does not have yet."""

    def undo(self, address: str, change: Any, deadline: Deadline) -> None:
        """Safe however far the change got, and if someone else has since overruled it."""


class Journal:
    def __init__(self, ledger: Ledger, sysfs: Sysfs, boot_id: str) -> None:
        self._ledger = ledger
        self._sysfs = sysfs
        self._boot_id = boot_id

    def of(self, address: str) -> tuple[AnyChange, ...]:
        return self._ledger.get(address).changes

    def everything(self) -> list[tuple[str, AnyChange]]:
        return [
            (a, change) for a, record in self._ledger.records().items() for change in record.changes
        ]

    @property
    def is_saved(self) -> bool:
        return self._ledger.is_saved

    def find(self, address: str, kind: type[C], key: object = None) -> C | None:
        found = (c for c in self.of(address) if isinstance(c, kind) and key in (None, c.key))
        return next(found, None)

    def is_in_force(self, address: str, change: Change) -> bool:
        """False once the driver has let go of the GPU, and with it of what we set."""
        return change.serial == self._sysfs.binding(address).serial

    def begin(self, address: str, change: C, claim: ClaimRef) -> C:
        """Sync the intent to disk. It takes the place, and the users, of one with the same key."""
        serial = self._sysfs.binding(address).serial
        change = replace(change, boot_id=self._boot_id, serial=serial)

        def edit(last: Change | None) -> Change:
            users = dict.fromkeys((*(last.claims if last else ()), claim))
            return replace(change, claims=tuple(users))

        self._ledger.commit(address, _editor(change.key, edit))
        return change

    def join(self, address: str, change: Change, claim: ClaimRef) -> None:
        """Become one of the users of a change that is in force."""
        self.begin(address, replace(change, failure=""), claim)

    def finish(self, address: str, change: Change, **fields: object) -> None:
        edit = _editor(change.key, lambda last: last and replace(last, done=True, **fields))
        self._ledger.commit(address, edit)

    def disown(self, address: str, uid: str) -> None:
        """All at once, or a change could be undone while another still stands on it."""

        def leave(change: AnyChange) -> AnyChange:
            return replace(change, claims=tuple(c for c in change.claims if c.uid != uid))

        self._ledger.amend(address, lambda r: replace(r, changes=tuple(map(leave, r.changes))))

    def fail(self, address: str, change: Change, why: str) -> None:
        """Only a debt can fail: not a change that has users, or has been undone meanwhile."""

        def edit(last: Change | None) -> Change | None:
            return replace(last, failure=why) if last and not last.claims else last

        self._ledger.amend(address, _editor(change.key, edit))

    def forget(self, address: str, change: Change) -> None:
        self._ledger.amend(address, _editor(change.key, lambda _last: None))

    def copy_for(self, address: str, claim: ClaimRef) -> GpuRecord:
        """The GPU's record as far as it concerns one claim."""
        record = self._ledger.get(address)
        own = (replace(c, claims=(claim,)) for c in record.changes if c.belongs_to(claim.uid))
        return replace(record, changes=tuple(own), verdict=None)


def _editor(key: object, edit: Callable[[Any], Any]) -> Callable[[GpuRecord], GpuRecord]:
    def apply(record: GpuRecord) -> GpuRecord:
        changes = {change.key: change for change in record.changes}
        changes[key] = edit(changes.get(key))
        return replace(record, changes=tuple(filter(None, changes.values())))

    return apply


def for_each_gpu(grants: Collection[Grant], act: Callable[[Grant], None]) -> None:
    """GPUs side by side, since eight in turn would not fit in the kubelet's deadline."""

    def on_one(address: str) -> None:
        for grant in (grant for grant in grants if grant.address == address):
            with about(grant):
                act(grant)

    in_parallel(on_one, dict.fromkeys(grant.address for grant in grants))


@contextmanager
def about(grant: Grant) -> Iterator[None]:
    """Name the GPU in any error, and keep what the error says about trying again."""
    try:
        yield
    except StillRunning as error:
        advice = "it recovers by itself when that ends, or else reboot the node"
        raise PluginError(f"{grant}: {error}; {advice}") from error
    except PluginError as error:
        kind = type(error) if type(error) in (Busy, Unavailable) else PluginError
        raise kind(f"{grant}: {str(error).removeprefix(f'{grant}: ')}") from error
