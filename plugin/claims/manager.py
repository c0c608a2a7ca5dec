"""Prepare and unprepare. Both are safe to repeat, and to run at once for different claims."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from plugin.claims.adoption import Adoption
from plugin.claims.changelog import ChangeLog
from plugin.claims.locks import Locks
from plugin.claims.plan import ClaimPlan, Phase, check_offered, make_plan
from plugin.claims.runner import ChangeRunner
from plugin.claims.specs import Specs
from plugin.claims.step import errors_about
from plugin.claims.store import ClaimStore
from plugin.claims.undo import UndoRunner
from plugin.dra.driver import PreparedDevice
from plugin.host.nvml.client import Nvml
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import Snapshot
from plugin.model.availability import Reason
from plugin.model.claim import Claim, is_reallocated, parse_claim
from plugin.model.claim_ref import ClaimRef, is_safe_uid
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem
from plugin.runtime.timing import Deadline, retry

_RECHECK_SECONDS = 1.0
_SHARE_FOR_APPLYING = 0.8  # The rest of a call's time is for undoing, should that be needed.


class ClaimManager:
    """Takes each claim from the kubelet's call to its CDI spec, and back.

    It locks the claim first, and then all of that claim's GPUs at once.
    """

    def __init__(
        self,
        *,
        pool: str,
        fetch: Callable[[ClaimRef, Deadline], dict[str, Any]],
        inventory: Inventory,
        store: ClaimStore,
        specs: Specs,
        changes: ChangeLog,
        runner: ChangeRunner,
        undo: UndoRunner,
        adoption: Adoption,
        claim_locks: Locks,
        gpu_locks: Locks,
        nvml: Nvml,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a claim has got its GPUs, or has given them up."""
        self._pool = pool
        self._fetch = fetch
        self._inventory = inventory
        self._store = store
        self._specs = specs
        self._changes = changes
        self._runner = runner
        self._undo = undo
        self._adoption = adoption
        self._claim_locks = claim_locks
        self._gpu_locks = gpu_locks
        self._nvml = nvml
        self._on_change = on_change

    def prepare(self, ref: ClaimRef, deadline: Deadline) -> list[PreparedDevice]:
        """Succeeds only if the devices and their spec exist now; a record alone is never enough.

        A claim that is already prepared needs no API server. A first attempt that fails leaves
        nothing behind.
        """
        ref.validate()
        with self._claim_locks.hold([ref.uid], deadline):
            if deadline.expired:  # Its caller has gone, and may have unprepared it since.
                raise PluginError("the call came too late; try again")
            plan = self._store.get(ref.uid)
            if plan and plan.phase.is_prepared:
                if not self._is_reallocated(ref, plan, deadline):
                    return retry(lambda: self._prepare_again(plan, deadline), deadline)
                self._unprepare_locked(ref.uid, deadline)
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
                self._unprepare_locked(uid, deadline)
            return holds

    def release(self, uid: str) -> list[str]:
        """Forget a claim, and return the GPUs on which that may leave something to undo."""
        self._specs.remove(uid)
        self._adoption.release(uid)
        addresses = self._changes.release(uid)
        if (addresses and not self._changes.is_saved) or not self._adoption.is_saved:
            self._store.mark_released(uid)
        self._store.delete(uid)
        self._on_change()
        return addresses

    def maintain(self) -> list[Problem]:
        """Adopt the claims that have come within reach, and report the state of the records."""
        self._adoption.adopt_ready_claims(self._inventory.snapshot)
        marked = self._store.released()
        if self._changes.is_saved and self._adoption.is_saved:
            self._store.unmark(marked)
        return [*self._store.problems(), *self._adoption.problems]

    def _is_reallocated(self, ref: ClaimRef, plan: ClaimPlan, deadline: Deadline) -> bool:
        """A kubelet that has lost track of a claim skips its unprepare, so ask the API server.

        If that does not answer within a second, the saved record is used.
        """
        with suppress(PluginError):
            stored = self._fetch(ref, Deadline(min(_RECHECK_SECONDS, deadline.remaining / 4)))
            return is_reallocated(plan.claim, stored, self._pool)
        return False

    def _prepare_new(self, claim: Claim, deadline: Deadline) -> list[PreparedDevice]:
        snapshot = self._revalidate(claim, deadline)
        self._adoption.adopt_ready_claims(snapshot)
        if (plan := self._store.get(claim.ref.uid)) and plan.phase.is_prepared:
            return self._prepare_again(plan, deadline)
        plan = self._runner.review(make_plan(claim, snapshot))
        if not self._runner.changes_hardware(plan):
            plan = replace(plan, phase=Phase.PREPARED)  # So that one write of its record is enough.
        self._store.update_salvaged(snapshot)
        self._adoption.check_waiting_claims(plan, snapshot)

        with self._gpu_locks.hold(plan.addresses, deadline), self._nvml.hold(plan.addresses):
            self._runner.check_compatible(
                plan, self._store.holders(plan.addresses, besides=plan.uid)
            )
            self._finish_pending_undos(plan, deadline.share(_SHARE_FOR_APPLYING))
            self._runner.check_changes(plan)
            # If only the claim's record was lost, its pod is running and must keep what it has.
            if self._store.get(plan.uid) or plan.uid in self._changes.owner_ids():
                return self._carry_out(plan, deadline)
            # A recorded claim pins its GPUs to DRA. So check before the record is made, and again
            # after any scan that had not seen the record, and may have changed a GPU's role.
            self._check_offered(plan, deadline)
            self._store.save(plan)
            try:
                self._check_offered(plan, deadline)
                return self._carry_out(plan, deadline)
            except BaseException:
                self._undo.undo_locked(self.release(plan.uid), deadline)
                raise

    def _prepare_again(self, plan: ClaimPlan, deadline: Deadline) -> list[PreparedDevice]:
        """A new driver, or a reset, may have taken away what we had set up."""
        snapshot = self._revalidate(plan.claim, deadline)
        if not self._runner.changes_hardware(plan):
            return self._write_spec(plan, snapshot)
        with self._gpu_locks.hold(plan.addresses, deadline), self._nvml.hold(plan.addresses):
            return self._carry_out(plan, deadline)

    def _revalidate(self, claim: Claim, deadline: Deadline) -> Snapshot:
        names = [allocation.device for allocation in claim.allocations]
        return self._inventory.revalidate(names, deadline)

    def _check_offered(self, plan: ClaimPlan, deadline: Deadline) -> None:
        snapshot = self._inventory.catch_up(deadline)
        if self._runner.changes_hardware(plan):  # Wait here, while we hold the GPUs' NVML workers.
            for address in plan.addresses:
                if snapshot.gpu(address).availability.reason != Reason.UNHEALTHY:
                    self._inventory.wait_for_gpu(address, deadline.share(_SHARE_FOR_APPLYING))
        check_offered(plan, self._inventory.snapshot)

    def _finish_pending_undos(self, plan: ClaimPlan, deadline: Deadline) -> None:
        errors = self._undo.undo_locked(plan.addresses, deadline)
        for device in plan.held:
            if device.address in errors:
                with errors_about(device):
                    raise errors[device.address]

    def _carry_out(self, plan: ClaimPlan, deadline: Deadline) -> list[PreparedDevice]:
        deadline = deadline.share(_SHARE_FOR_APPLYING)
        if self._runner.changes_hardware(plan):
            self._runner.apply(plan, deadline)
            self._inventory.wake()
            for address in plan.addresses:  # Or a short delay of NVML's would undo it all.
                self._inventory.wait_for_gpu(address, deadline)
            copies = self._changes.copies_for(plan.addresses, plan.owner)
            phase = Phase.ADOPTED if plan.phase == Phase.ADOPTED else Phase.PREPARED
            plan = replace(plan, phase=phase, gpu_copies=copies)
        if plan != self._store.get(plan.uid):
            self._store.save(plan)
        prepared = self._write_spec(plan, self._inventory.snapshot)
        self._on_change()  # Now, so that health monitoring can take over the GPUs' NVML workers.
        return prepared

    def _unprepare_locked(self, uid: str, deadline: Deadline) -> None:
        plan = self._store.get(uid)
        # Keep the NVML workers that health monitoring has, so that the undo need not start any.
        with self._nvml.hold(plan.addresses if plan else ()):
            self._undo.undo(self.release(uid), deadline)

    def _write_spec(self, plan: ClaimPlan, snapshot: Snapshot) -> list[PreparedDevice]:
        return [
            PreparedDevice(d.allocation.parent_request, d.name, cdi_ids, d.allocation.share_id)
            for d, cdi_ids in zip(plan.devices, self._specs.write(plan, snapshot), strict=True)
        ]
