"""Prepare and unprepare. Both are safe to repeat, and to run at once for different claims."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from plugin.claims.adoption import Adoption
from plugin.claims.changes import Changes
from plugin.claims.locks import Locks
from plugin.claims.plan import Grant, Plan, check_exclusive, check_offered, make_plan, salvage_plan
from plugin.claims.specs import Specs
from plugin.claims.store import ClaimStore
from plugin.host.nvml.client import Nvml
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import Snapshot
from plugin.model.claim import Claim, ClaimRef, is_reallocated, is_safe_uid, parse_claim
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import in_parallel
from plugin.runtime.timing import Deadline, retry

_RECHECK_SECONDS = 1.0
_SHARE_FOR_APPLYING = 0.8  # The rest of a call's time is for undoing, should that be needed.


class Prepared(Struct, frozen=True):
    grant: Grant
    cdi_ids: list[str]


class Claims:
    def __init__(
        self,
        *,
        pool: str,
        fetch: Callable[[ClaimRef, Deadline], dict[str, Any]],
        inventory: Inventory,
        store: ClaimStore,
        specs: Specs,
        changes: Changes,
        adoption: Adoption,
        gpu_locks: Locks,
        gates: Callable[[str], bool],
        nvml: Nvml,
        on_change: Callable[[], None],
        status: Status,
    ) -> None:
        self._pool = pool
        self._fetch = fetch
        self._inventory = inventory
        self._store = store
        self._specs = specs
        self._changes = changes
        self._adoption = adoption
        self._gpu_locks = gpu_locks
        self._gates = gates
        self._nvml = nvml
        self._on_change = on_change
        self._status = status
        self._claim_locks = Locks("claim")
        self._specs_follow: Snapshot | None = None
        self._salvaged: dict[str, list[str]] = {}

    def prepare(self, ref: ClaimRef, deadline: Deadline) -> list[Prepared]:
        """Succeeds only if the devices and their spec exist now; a record alone is never enough.

        A claim that is already prepared needs no API server. A first attempt that fails leaves
        nothing behind.
        """
        ref.validate()
        with self._claim_locks.hold([ref.uid], deadline):
            if deadline.expired:  # Its caller has gone, and may have unprepared it since.
                raise PluginError("the call came too late; try again")
            plan = self._store.get(ref.uid)
            if plan and plan.done:
                if not self._is_reallocated(ref, plan, deadline):
                    return retry(lambda: self._prepare_again(plan, deadline), deadline)
                self._undo(ref.uid, deadline)
            stored = retry(lambda: self._fetch(ref, deadline), deadline)
            claim = parse_claim(ref, stored, self._pool)
            if not claim.allocations:
                return []
            return retry(lambda: self._prepare_new(claim, deadline), deadline)

    def unprepare(self, uid: str, deadline: Deadline) -> None:
        """Needs no API server, no NVML and no record, so that pods can always finish.

        What cannot be undone in time stays with its GPU, which is withdrawn until it has been.
        """
        if is_safe_uid(uid):  # Otherwise it cannot have been prepared.
            self.unprepare_if(uid, lambda: True, deadline)

    def unprepare_if(self, uid: str, condition: Callable[[], bool], deadline: Deadline) -> bool:
        """No prepare of the claim can come between the check and the act."""
        with self._claim_locks.hold([uid], deadline):
            if holds := condition():
                self._undo(uid, deadline)
            return holds

    def recover(self) -> None:
        """Run once, before the first call."""
        with suppress(PluginError):  # Then the records stay, and the next start tries again.
            for uid in self._store.of_earlier_boots():
                self._specs.remove(uid)  # Its minors may be other GPUs' by now.
            self._store.begin_boot()
        for uid in self._store.damaged():
            if devices := self._specs.devices_named(uid):
                self._salvaged[uid] = devices
                self._store.remember(salvage_plan(uid, devices, self._inventory.snapshot))
        released = self._store.released() - set(self._store.uids())
        for uid in released | self._changes.cut_short(self._store.plans()):
            with suppress(PluginError):
                self._release(uid)

    def maintain(self) -> None:
        """Pay debts, and keep specs true as the driver, the GPUs or their folder change."""
        snapshot = self._inventory.snapshot
        self._adoption.catch_up(snapshot)
        self._changes.settle_in_background()
        for uid in self._store.released():
            if self._changes.is_saved and self._adoption.is_saved:
                self._store.unmark(uid)
        uids = set(self._store.uids())
        if uids and snapshot == self._specs_follow:
            uids -= self._specs.uids_on_disk()
        self._specs_follow = snapshot
        problems = filter(None, map(self._rewrite_spec, sorted(uids)))
        self._status.report("claims", *self._store.problems(), *self._adoption.problems, *problems)

    def _is_reallocated(self, ref: ClaimRef, plan: Plan, deadline: Deadline) -> bool:
        """A kubelet that has lost track of a claim skips its unprepare. No answer is a no."""
        with suppress(PluginError):
            stored = self._fetch(ref, Deadline(min(_RECHECK_SECONDS, deadline.remaining / 4)))
            return is_reallocated(plan.claim, stored, self._pool)
        return False

    def _prepare_new(self, claim: Claim, deadline: Deadline) -> list[Prepared]:
        uid = claim.ref.uid
        snapshot = self._inventory.confirm(claim.allocations)
        self._adoption.catch_up(snapshot)
        if (plan := self._store.get(uid)) and plan.done:
            return self._prepare_again(plan, deadline)
        plan = make_plan(claim, snapshot, self._gates)
        for other, devices in self._salvaged.items():  # A GPU that lost its name may have it again.
            self._store.improve(salvage_plan(other, devices, snapshot))
        self._adoption.require_settled(plan, snapshot)
        with self._gpu_locks.hold(plan.addresses, deadline), self._nvml.hold(plan.addresses):
            check_exclusive(plan, self._store.holders(plan.addresses, besides=uid))
            self._changes.clear_way(plan, deadline.share(_SHARE_FOR_APPLYING))
            # If only the claim's record was lost, its pod is running and must keep what it has.
            if self._store.get(uid) or uid in self._changes.users():
                return self._carry_out(plan, deadline)
            # Before the record, which would draw the GPU to DRA; and again once that pins it.
            check_offered(plan, self._inventory.snapshot)
            self._store.save(plan)
            try:
                check_offered(plan, self._inventory.after_current_look())
                return self._carry_out(plan, deadline)
            except BaseException:
                in_parallel(lambda a: self._changes.settle(a, deadline), self._release(uid))
                raise

    def _prepare_again(self, plan: Plan, deadline: Deadline) -> list[Prepared]:
        """A new driver, or a reset, may have taken away what we had set up."""
        snapshot = self._inventory.confirm(plan.claim.allocations)
        if not plan.changes_hardware:
            return self._deliver(plan, snapshot)
        with self._gpu_locks.hold(plan.addresses, deadline), self._nvml.hold(plan.addresses):
            return self._carry_out(plan, deadline)

    def _carry_out(self, plan: Plan, deadline: Deadline) -> list[Prepared]:
        deadline = deadline.share(_SHARE_FOR_APPLYING)
        if plan.changes_hardware:
            plan = replace(plan, done=True, records=self._changes.apply(plan, deadline))
            for address in plan.addresses:  # So that we do not undo it all for want of a moment.
                self._inventory.settled_gpu(address, deadline)
        if plan != self._store.get(plan.claim.ref.uid):
            self._store.save(plan)
        prepared = self._deliver(plan, self._inventory.snapshot)
        self._on_change()  # While we still hold the GPUs' workers, which go on as their watchers.
        return prepared

    def _undo(self, uid: str, deadline: Deadline) -> None:
        def settle(address: str) -> None:
            try:
                with self._gpu_locks.hold([address], deadline):
                    self._changes.settle(address, deadline)
            except Busy as error:
                self._changes.declare_overdue(address, str(error))

        plan = self._store.get(uid)
        with self._nvml.hold(plan.addresses if plan else ()):  # A watcher's worker serves the undo.
            in_parallel(settle, self._release(uid))

    def _deliver(self, plan: Plan, snapshot: Snapshot) -> list[Prepared]:
        return list(map(Prepared, plan.grants, self._specs.write(plan, snapshot)))

    def _release(self, uid: str) -> list[str]:
        """Forget a claim, and return the GPUs on which that leaves a debt."""
        self._specs.remove(uid)
        self._adoption.release(uid)
        indebted = self._changes.disown(uid)
        if (indebted and not self._changes.is_saved) or not self._adoption.is_saved:
            self._store.mark_released(uid)
        self._store.delete(uid)
        self._on_change()
        return indebted

    def _rewrite_spec(self, uid: str) -> Problem | None:
        try:
            with self._claim_locks.hold([uid], Deadline(0)):
                plan = self._store.get(uid)
                return self._rewrite_locked(plan) if plan and plan.done else None
        except Busy:
            self._specs_follow = None  # The call at work on it may have seen an older snapshot.
            return None

    def _rewrite_locked(self, plan: Plan) -> Problem | None:
        ref = plan.claim.ref
        try:
            self._specs.write(plan, self._inventory.snapshot)
        except Unavailable:
            pass  # NVML's answer will bring a new snapshot.
        except PluginError as error:
            # The old spec could hand a restarted container a node that is now another GPU's.
            with suppress(PluginError):
                self._specs.withdraw(ref.uid)
            return Problem("ClaimDegraded", f"claim {ref} cannot start containers: {error}")
        return None
