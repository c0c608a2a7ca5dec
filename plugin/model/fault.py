"""A GPU's fault, and the rules for when it is over."""

from msgspec import Struct
from msgspec.structs import replace

from plugin.model.xids import Action, Checkup

_LEAST_MILLIWATTS = 5_000  # Less than a data-centre GPU draws when idle.


class Fault(Struct, frozen=True):
    """Why a GPU is unhealthy. It lasts until the GPU has been reset and passes a probe."""

    xid: int | None
    """None if the GPU was found to be out of order without one."""
    action: Action
    time: str
    boot_id: str
    serial: int
    """The `Binding.serial` at the time. A new binding has initialised the GPU afresh."""
    energy: int | None = None
    """The driver's counter at a probe since the fault, in persistence mode. A reset lowers it."""
    clears_on_probe: bool = False
    """Whether a probe that passes is enough by itself."""
    uptime: int | None = None
    """The node's uptime at the latest fault, rounded so that a burst of XIDs seldom changes it.

    None unless the GPU has been in persistence mode since.
    """

    def __str__(self) -> str:
        if self.action == Action.RESET:
            cause, cure = "the driver has given up on it", "reset it with nvidia-smi -r"
        else:
            cause, cure = "it has fallen off the bus", "reboot the node"
        if self.xid is not None:
            cause = f"it logged XID {self.xid}"
        return f"{cause} at {self.time}; {cure}, and if it stays out run `gpu-dra health clear`"

    def predates(self, boot_id: str, serial: int) -> bool:
        """Whether the node has been rebooted, or the GPU rebound, since."""
        return (self.boot_id, self.serial) != (boot_id, serial)

    def joined(self, later: "Fault") -> "Fault":
        """Merge two faults: show the more severe, and keep the stricter rule for clearing."""
        if self.predates(later.boot_id, later.serial):
            return later
        shown = max(self, later, key=lambda f: (f.action == Action.REBOOT, f.xid is not None))
        stricter = self if later.clears_on_probe else later
        return replace(stricter, xid=shown.xid, action=shown.action, time=shown.time)

    def confirmed(self, needs: Action) -> "Fault":
        """After a probe has seen the fault. A later one will then see its end."""
        action = needs if needs == Action.REBOOT else self.action
        return replace(self, action=action, clears_on_probe=True)

    def after(self, checkup: Checkup, uptime: float, *, rebound: bool) -> "Fault | None":
        """None if the GPU has recovered. NVML counts no resets, so we go by what one changes."""
        was_reset = self.clears_on_probe or rebound or self._counter_restarted(checkup, uptime)
        if was_reset and not checkup.remap_pending:
            return None
        if not checkup.persistence:
            return replace(self, energy=None, uptime=None, clears_on_probe=was_reset)
        return replace(self, energy=checkup.energy or self.energy, clears_on_probe=was_reset)

    def _counter_restarted(self, checkup: Checkup, uptime: float) -> bool:
        # A GPU that answered no probe before its reset has no earlier reading to compare with.
        elapsed = 0 if self.uptime is None else uptime - self.uptime
        least = elapsed * _LEAST_MILLIWATTS if self.energy is None else self.energy
        return bool(checkup.persistence and checkup.energy and checkup.energy < least)
