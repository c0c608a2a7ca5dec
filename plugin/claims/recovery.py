"""At a start, ends the claims whose prepare or unprepare a crash or a rollback has cut short."""

from collections.abc import Callable
from contextlib import suppress

from plugin.claims.changelog import ChangeLog
from plugin.claims.plan import Phase
from plugin.claims.specs import Specs
from plugin.claims.store import ClaimStore
from plugin.inventory.snapshot import Snapshot
from plugin.model.errors import PluginError
from plugin.state.codec import is_first_kind


def recover(
    store: ClaimStore,
    changes: ChangeLog,
    specs: Specs,
    snapshot: Snapshot,
    release: Callable[[str], object],
) -> None:
    """Run once, before the kubelet's first call. What it releases is undone in the background."""
    with suppress(PluginError):  # Then the records stay, and the next start tries again.
        for uid in store.of_earlier_boots():
            specs.remove(uid)  # Its minors may be other GPUs' by now.
        store.begin_boot()
    for uid in store.damaged():
        if names := specs.devices_named(uid):
            store.salvage(uid, names, snapshot)
    ended = interrupted_owners(store, changes, snapshot)
    for owner_id in ended | ended_during_rollback(store, changes, specs.exists):
        with suppress(PluginError):
            release(owner_id)


def interrupted_owners(store: ClaimStore, changes: ChangeLog, snapshot: Snapshot) -> set[str]:
    """The ids of the owners to release. No container can be using what they have set up."""
    plans, recorded = store.plans(), set(store.uids())
    found = store.released() - recorded
    found |= {plan.uid for plan in plans if plan.phase == Phase.PREPARING}
    for address, change in changes.all():
        owners = {owner.id for owner in change.owners}
        gpu = snapshot.gpus.get(address)
        if change.unbinds_gpu and not change.done:
            found |= owners
        elif not change.done:  # A repeated prepare may have been making it again for a running pod.
            found |= owners - recorded
        elif change.unbinds_gpu and gpu and not gpu.binding.vfio_ready:
            # On a full disk, deleting the claim's record can succeed while saving the GPU's fails.
            found |= owners - recorded
        for plan in plans:  # An unprepare releases the changes first, and deletes the record last.
            copies = plan.gpu_copies[address].changes if address in plan.gpu_copies else ()
            if plan.uid not in owners and any(c.identity == change.identity for c in copies):
                found.add(plan.uid)
    return found


def ended_during_rollback(
    store: ClaimStore, changes: ChangeLog, has_spec: Callable[[str], bool]
) -> set[str]:
    """The claims that the first release unprepared, leaving changes that it did not know."""
    in_later_changes: set[str] = set()
    still_known = {*store.uids(), *store.damaged()}
    for _, change in changes.all():
        claims = {owner.id for owner in change.owners if owner.claim}
        if is_first_kind(change):
            still_known |= claims
        else:
            in_later_changes |= claims
    return {uid for uid in in_later_changes - still_known if not has_spec(uid)}


def recover_without_dra(store: ClaimStore, changes: ChangeLog, snapshot: Snapshot) -> None:
    """For `nvidia-device-plugin`. Claims that were prepared in full may have pods, and stay."""
    for owner_id in interrupted_owners(store, changes, snapshot):
        changes.release(owner_id)
        if not changes.is_saved:
            store.mark_released(owner_id)
        with suppress(PluginError):
            store.delete(owner_id)
