"""What a GPU needs, going by an XID (as NVIDIA's catalogue says) or by NVML's own advice."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from plugin.compat import old_names

__getattr__ = old_names(__name__)


class Action(StrEnum):
    """What an XID calls for, from the mildest to the gravest."""

    IGNORE = "ignore"
    APPLICATION = "application"
    PROBE = "probe"
    """The catalogue makes it depend on details, so the driver is asked what the GPU needs."""
    RESET = "reset"
    REBOOT = "reboot"


TABLE: dict[Action, tuple[int, ...]] = {
    Action.IGNORE: (
        *(14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157),
        *(160, 161),
    ),
    Action.APPLICATION: (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 45, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80),
        *(82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139, 151),
    ),
    Action.RESET: (46, 48, 54, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    Action.REBOOT: (79,),
}
"""Any other XID has the action PROBE."""

RECOVERY = dict.fromkeys((1, 4, 6), Action.RESET) | dict.fromkeys((2, 7), Action.REBOOT)
"""By NVML's number for the recovery action. The others ask nothing of the GPU itself."""


def classify(xid: int, overrides: Mapping[int, Action]) -> Action:
    listed = (action for action, xids in TABLE.items() if xid in xids)
    return overrides.get(xid) or next(listed, Action.PROBE)


class Checkup(Struct, frozen=True):
    """A probe's findings."""

    recovery: int = 0
    energy: int | None = None
    remap_pending: bool = False
    remap_failed: bool = False
    persistence: bool = True
    """Without it the GPU shuts down after its last user, which may restart the energy counter."""

    @property
    def needs(self) -> Action | None:
        """What the driver itself says that the GPU needs."""
        return RECOVERY.get(self.recovery, Action.RESET if self.remap_failed else None)
