"""One module for each kind of change to hardware."""

from plugin.claims.step import Step
from plugin.claims.steps import mig, mps, sharing, vfio

STEPS: tuple[type[Step], ...] = (
    vfio.VfioStep,
    mig.MigStep,
    sharing.SharingStep,
    mps.MpsStep,
)
"""Prepare applies them from first to last, and undo goes from last to first."""
