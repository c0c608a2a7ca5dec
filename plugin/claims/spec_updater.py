"""Keeps the CDI specs of prepared claims true between the kubelet's calls."""

from contextlib import suppress

from plugin.claims.locks import Locks
from plugin.claims.plan import ClaimPlan
from plugin.claims.specs import Specs
from plugin.claims.store import ClaimStore
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import Snapshot
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.runtime.status import Problem
from plugin.runtime.timing import Deadline


class SpecUpdater:
    """Rewrites a spec when the driver or a GPU has changed, or the specs' folder was wiped."""

    def __init__(
        self, inventory: Inventory, store: ClaimStore, specs: Specs, claim_locks: Locks
    ) -> None:
        self._inventory = inventory
        self._store = store
        self._specs = specs
        self._claim_locks = claim_locks
        self._specs_are_of: Snapshot | None = None

    def update(self) -> list[Problem]:
        """Returns a problem for each claim whose spec cannot be written now."""
        snapshot = self._inventory.snapshot
        uids = set(self._store.uids())
        if uids and snapshot == self._specs_are_of:
            uids -= self._specs.uids_on_disk()
        self._specs_are_of = snapshot
        problems = (self._rewrite_spec(uid) for uid in sorted(uids))
        return [problem for problem in problems if problem]

    def _rewrite_spec(self, uid: str) -> Problem | None:
        try:
            with self._claim_locks.hold([uid], Deadline(0)):
                plan = self._store.get(uid)
                if plan is None or not plan.phase.is_prepared:
                    return None
                return self._rewrite_locked(plan)
        except Busy:
            self._specs_are_of = None  # The call at work on it may have seen an older snapshot.
            return None

    def _rewrite_locked(self, plan: ClaimPlan) -> Problem | None:
        try:
            self._specs.write(plan, self._inventory.snapshot)
        except Unavailable:
            pass  # NVML's answer will bring a new snapshot.
        except PluginError as error:
            # The old spec could hand a restarted container a node that is now another GPU's.
            with suppress(PluginError):
                self._specs.delete_spec(plan.uid)
            message = f"claim {plan.claim.ref} cannot start containers: {error}"
            return Problem("ClaimDegraded", message)
        return None
