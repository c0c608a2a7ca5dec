"""Takes a plan through every step, in order."""

from collections.abc import Iterable, Sequence

from cdi.spec import Edits
from plugin.claims.changelog import ChangeLog
from plugin.claims.plan import ClaimPlan, PlannedDevice, check_exclusive
from plugin.claims.step import Step
from plugin.model.errors import Busy
from plugin.runtime.timing import Deadline


class ChangeRunner:
    """Asks the steps about a plan, and has them make its changes. It knows no step by name."""

    def __init__(self, steps: Sequence[Step], changes: ChangeLog) -> None:
        self._steps = steps
        self._changes = changes

    def review(self, plan: ClaimPlan) -> ClaimPlan:
        for step in self._steps:
            plan = step.review(plan)
        return plan

    def changes_hardware(self, plan: ClaimPlan) -> bool:
        return any(step.is_needed(plan) for step in self._steps)

    def check_compatible(self, plan: ClaimPlan, others: Iterable[ClaimPlan]) -> None:
        """Raise if the plan conflicts with another claim on its GPUs."""
        for other in others:
            check_exclusive(plan, other)
            for step in self._steps:
                step.check_compatible(plan, other)

    def check_changes(self, plan: ClaimPlan) -> None:
        """Raise if another owner's change is in the way. That owner may have no claim record."""
        for device in plan.held:
            shared = device.allocation.share_id is not None
            for change in self._changes.on(device.address):
                if change.is_owned_by(plan.uid) or change.allows_other_claim(
                    device.placement, shared=shared
                ):
                    continue
                owners = ", ".join(map(str, change.owners)) or "a claim that has just ended"
                raise Busy(f"it is still set up for {owners}").about(device)

    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        for step in self._steps:
            if step.is_needed(plan):
                step.apply(plan, deadline)

    def container_edits(self, plan: ClaimPlan, device: PlannedDevice) -> Edits:
        edits = Edits()
        for step in self._steps:
            if step.is_needed(plan) and not device.allocation.admin:
                edits += step.container_edits(plan, device)
        return edits
