"""Changes to hardware: record the intent, act, mark it done.

Failure, unprepare and recovery share one way back. They disown a change, which makes it a debt once
it has no other user, and whoever next holds the GPU's lock pays it.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from plugin.claims.journal import Journal, Step, about
from plugin.claims.locks import Locks
from plugin.claims.plan import Grant, Plan
from plugin.host.children import StillRunning
from plugin.host.nvml.client import Nvml
from plugin.inventory.inventory import Inventory
from plugin.inventory.ledger import GpuRecord
from plugin.model.changes import Change, Partition, Switch
from plugin.model.claim import ClaimRef
from plugin.model.errors import Busy, PluginError
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff, Deadline

_BACKGROUND_SECONDS = 120.0


class Changes:
    def __init__(
        self,
        journal: Journal,
        inventory: Inventory,
        steps: Sequence[Step],
        locks: Locks,
        nvml: Nvml,
    ) -> None:
        """`steps` are in the order in which they apply."""
        self._journal = journal
        self._inventory = inventory
        self._steps = steps
        self._locks = locks
        self._nvml = nvml
        self._backoff: dict[str, Backoff] = defaultdict(lambda: Backoff(1, 60))
        self._not_before: dict[str, Deadline] = {}

    def clear_way(self, plan: Plan, deadline: Deadline) -> None:
        """Pay what is owed on the plan's GPUs, whose locks the caller holds."""
        for grant in plan.held:
            with about(grant):
                self._pay(grant.address, deadline)
                # Normally that claim's own record has said so already, but it may be lost.
                for change in self._journal.of(grant.address):
                    if not change.belongs_to(plan.claim.ref.uid) and _excludes(change, grant):
                        raise Busy(
                            f"it is still set up for claim {', '.join(map(str, change.claims))}"
                        )

    def apply(self, plan: Plan, deadline: Deadline) -> dict[str, GpuRecord]:
        """Make what is missing, and return the records of the plan's GPUs."""
        for step in self._steps:
            step.apply(plan, deadline)
        self._inventory.refresh()
        return {a: self._journal.copy_for(a, plan.claim.ref) for a in sorted(plan.addresses)}

    def disown(self, uid: str) -> list[str]:
        """End a claim's use of its changes, and return the GPUs that they are on."""
        addresses = sorted({a for a, c in self._journal.everything() if c.belongs_to(uid)})
        for address in addresses:
            self._journal.disown(address, uid)
        return addresses

    @property
    def is_saved(self) -> bool:
        """Whether a restart would know all that we do."""
        return self._journal.is_saved

    def users(self) -> dict[str, ClaimRef]:
        return {
            claim.uid: claim for _, change in self._journal.everything() for claim in change.claims
        }

    def cut_short(self, plans: Collection[Plan]) -> set[str]:
        """The claims whose prepare or unprepare was interrupted by a crash."""
        recorded, gpus = {plan.claim.ref.uid for plan in plans}, self._inventory.snapshot.gpus
        uids = {plan.claim.ref.uid for plan in plans if not plan.done and not plan.salvaged}
        for address, change in self._journal.everything():
            users = {claim.uid for claim in change.claims}
            is_switch = isinstance(change, Switch)
            # A full disk can take the deletion of a claim's record and refuse the GPU's new one.
            undone = is_switch and address in gpus and not gpus[address].binding.vfio_ready
            if undone or not change.done:
                uids |= users if is_switch and not change.done else users - recorded
            for plan in plans:
                copies = plan.records[address].changes if address in plan.records else ()
                if any(copy.key == change.key for copy in copies):
                    uids |= {plan.claim.ref.uid} - users
        return uids

    def settle(self, address: str, deadline: Deadline) -> None:
        """Try to pay a GPU's debts, with its lock held. What cannot be paid now stays recorded."""
        with suppress(PluginError, OSError), self._nvml.hold([address]):
            self._pay(address, deadline)

    def declare_overdue(self, address: str, why: str) -> None:
        """Withdraw a GPU with debts whose lock is not to be had. Its holder may hang for long."""
        for change in self._journal.of(address):
            if not change.failure:
                self._journal.fail(address, change, why)
        self._inventory.refresh()

    def settle_in_background(self) -> None:
        """One thread for each GPU, so that a hang costs no other its recovery."""
        for address in {a for a, change in self._journal.everything() if not change.claims}:
            if self._not_before.get(address, Deadline(0)).expired:
                spawn("undo", partial(self._settle_if_free, address))

    def _settle_if_free(self, address: str) -> None:
        with suppress(Busy), self._locks.hold([address], Deadline(0)):
            self.settle(address, Deadline(_BACKGROUND_SECONDS))

    def _pay(self, address: str, deadline: Deadline) -> None:
        """The last kind first. A repeated prepare may have recorded them in another order."""
        changes = self._journal.of(address)
        debts = [
            (step, change)
            for step in self._steps
            for kind in step.kinds
            for change in changes
            if isinstance(change, kind) and not change.claims
        ]
        for step, debt in reversed(debts):
            try:
                step.undo(address, debt, deadline)
            except (PluginError, OSError) as error:
                self._journal.fail(address, debt, str(error))
                # Looking again for the end of a hang, or of a VM, costs nothing.
                if not (isinstance(debt, Switch) and isinstance(error, Busy | StillRunning)):
                    self._not_before[address] = Deadline(self._backoff[address].next())
                raise
            else:
                self._journal.forget(address, debt)
                self._backoff.pop(address, None)
            finally:
                self._inventory.refresh()


def _excludes(change: Change, grant: Grant) -> bool:
    if isinstance(change, Partition) and grant.placement:
        same = change.placement == grant.placement and grant.allocation.share_id
        return change.placement.overlaps(grant.placement) and not same
    return isinstance(change, Switch) or not (grant.placement or grant.allocation.share_id)
