"""What each XID means for a GPU, by the immediate action in NVIDIA's XID catalogue."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace


class Action(StrEnum):
    """From the mildest to the gravest."""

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

_LEAST_MILLIWATTS = 5_000  # Less than a data-centre GPU draws when idle.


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


class Verdict(Struct, frozen=True, omit_defaults=True):
    """A GPU is faulty. This holds until it has been reset and passes a probe."""

    xid: int | None
    """None if it was found to be out of order without one."""
    action: Action
    time: str
    boot_id: str
    serial: int
    """The GPU's binding at the time. A new one has initialised the GPU afresh."""
    energy: int | None = None
    """The driver's counter at a probe since the fault, in persistence mode. A reset lowers it."""
    on_probation: bool = False
    """Whether a probe that passes is enough by itself."""
    uptime: int | None = None
    """The node's at the latest fault, in whole seconds so that a storm seldom changes it.

    None unless the GPU has been in persistence mode since.
    """

    def __str__(self) -> str:
        reset = self.action == Action.RESET
        fault = "the driver has given up on it" if reset else "it has fallen off the bus"
        fault = fault if self.xid is None else f"it logged XID {self.xid}"
        cure = "reset it with nvidia-smi -r" if reset else "reboot the node"
        return f"{fault} at {self.time}; {cure}, and if it stays out run `gpu-dra health clear`"

    def predates(self, boot_id: str, serial: int) -> bool:
        return (self.boot_id, self.serial) != (boot_id, serial)

    def joined(self, later: "Verdict") -> "Verdict":
        """The graver fault is shown, and a reset must follow the last one that needs it."""
        if self.predates(later.boot_id, later.serial):
            return later
        shown = max(self, later, key=lambda v: (v.action == Action.REBOOT, v.xid is not None))
        binding = self if later.on_probation else later
        return replace(binding, xid=shown.xid, action=shown.action, time=shown.time)

    def confirmed(self, needs: Action) -> "Verdict":
        """A probe can see the fault, and so will see its end."""
        action = needs if needs == Action.REBOOT else self.action
        return replace(self, action=action, on_probation=True)

    def after(self, checkup: Checkup, uptime: float, *, rebound: bool) -> "Verdict | None":
        """What a passed probe leaves. NVML counts no resets, so we go by what one changes."""
        was_reset = self.on_probation or rebound or self._counter_restarted(checkup, uptime)
        if was_reset and not checkup.remap_pending:
            return None
        if not checkup.persistence:
            return replace(self, energy=None, uptime=None, on_probation=was_reset)
        return replace(self, energy=checkup.energy or self.energy, on_probation=was_reset)

    def _counter_restarted(self, checkup: Checkup, uptime: float) -> bool:
        # A GPU that answered no probe before its reset has no earlier reading to compare with.
        elapsed = 0 if self.uptime is None else uptime - self.uptime
        least = elapsed * _LEAST_MILLIWATTS if self.energy is None else self.energy
        return bool(checkup.persistence and checkup.energy and checkup.energy < least)
