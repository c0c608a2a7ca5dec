"""The two settings of a whole GPU that sharing needs: its time slice and its compute mode."""

import logging
import re
from itertools import product

from plugin.claims.plan import ClaimPlan, PlannedDevice
from plugin.claims.step import Step, for_each_gpu
from plugin.host.children import checked
from plugin.model.changes import HardwareChange, Owner
from plugin.model.errors import Busy, PluginError
from plugin.model.opaque import Sharing
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

TIME_SLICE, COMPUTE_MODE = "time slice", "compute mode"
_INTERVALS = ("Default", "Short", "Medium", "Long")
_MODES = ("Default", "ExclusiveThread", "Prohibited", "ExclusiveProcess")


class GpuSetting(HardwareChange, frozen=True):
    """We set the time slice or the compute mode."""

    kind = "Setting"

    name: str
    before: str
    value: str

    @property
    def key(self) -> object:
        return self.name

    @property
    def undo_action(self) -> str:
        return f"set the {self.name} back to {self.before}"


class SharingStep(Step):
    """Sets a whole GPU up for time-slicing or for MPS."""

    kinds = (GpuSetting,)

    def is_needed(self, plan: ClaimPlan) -> bool:
        return bool(_shared_gpus(plan))

    def review(self, plan: ClaimPlan) -> ClaimPlan:
        for device in plan.held:
            if device.sharing is None:
                continue
            gate = "MPSSupport" if device.sharing.strategy == "MPS" else "TimeSlicingSettings"
            if not self.context.settings.enabled(gate):
                message = f"the gate {gate} is off; turn it on, or remove `sharing`"
                raise PluginError(message).about(device)
        self.check_compatible(plan, plan)
        return plan

    def check_compatible(self, plan: ClaimPlan, other: ClaimPlan) -> None:
        """A device has one time slice, however many share it."""
        for ours, theirs in product(plan.held, other.held):
            if ours.name == theirs.name and _wanted(ours.sharing) != _wanted(theirs.sharing):
                raise Busy(
                    f"{ours} is shared with claim {other.claim.ref}, whose `sharing` differs; "
                    "give both the same"
                )

    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        def configure(device: PlannedDevice) -> None:
            self.inventory.wait_for_gpu(device.address, deadline).require_device(device.name)
            for name, value in _wanted(device.sharing).items():
                self._ensure(device.address, name, value, plan.owner, deadline)

        for_each_gpu(_shared_gpus(plan), configure)

    def undo(self, address: str, change: GpuSetting, deadline: Deadline) -> None:
        in_force = self.changes.is_in_force(address, change)
        if in_force and self._read(address, change.name, deadline) == change.value:
            self._write(address, change.name, change.before, deadline)

    def _ensure(
        self, address: str, name: str, value: str, owner: Owner, deadline: Deadline
    ) -> None:
        current = self._read(address, name, deadline)
        if current is None:
            if value == "Default":
                return
            raise PluginError(f"it cannot set its {name} to {value}; remove timeSlicingConfig")
        ours = self.changes.find_in_force(address, GpuSetting, name)
        if ours and current == ours.value == value:
            self.changes.join(ours, owner, address)
        elif current != value:
            change = GpuSetting(name=name, before=current, value=value)
            self.changes.begin(change, owner, address)
            self._write(address, name, value, deadline)
            self.changes.finish(change, address)

    def _read(self, address: str, name: str, deadline: Deadline) -> str | None:
        """None if the GPU has no such setting."""
        if name == COMPUTE_MODE:
            return _MODES[self._compute_mode(address, None, deadline)]
        try:
            table = self._policy(address, "--list", deadline)
        except PluginError as error:
            if "not supported" not in str(error).lower():
                raise
            return None
        match = re.search(rf"Timeslice\s+({'|'.join(_INTERVALS)})", table)
        return match[1] if match else None

    def _write(self, address: str, name: str, value: str, deadline: Deadline) -> None:
        log.info("setting the %s of %s to %s", name, address, value)
        if name == COMPUTE_MODE:
            self._compute_mode(address, _MODES.index(value), deadline)
        else:
            self._policy(address, f"--set-timeslice={_INTERVALS.index(value)}", deadline)

    def _compute_mode(self, address: str, mode: int | None, deadline: Deadline) -> int:
        return int(self.call_nvml("compute_mode", address, deadline, mode=mode))

    def _policy(self, address: str, flag: str, deadline: Deadline) -> str:
        """NVML has no public call for the time slice. The worker keeps nvidia-smi to this GPU."""
        driver = self.inventory.snapshot.require_driver()
        words = ["compute-policy", "-i", address, flag]
        argv = [self.context.tools.program(driver.files, "nvidia-smi"), *words]
        env = self.context.tools.environment(driver.files) | {"LC_ALL": "C"}
        ran = self.call_nvml("run", address, deadline, argv=argv, env=env)
        return checked(f"`nvidia-smi {' '.join(words)}`", ran["status"], ran["output"])


def _shared_gpus(plan: ClaimPlan) -> list[PlannedDevice]:
    """A MIG instance has neither setting."""
    return [device for device in plan.held if device.sharing and not device.placement]


def _wanted(sharing: Sharing | None) -> dict[str, str]:
    """What `sharing` means, however it was spelt. Having none means the defaults."""
    if sharing and sharing.strategy == "MPS":
        return {COMPUTE_MODE: "ExclusiveProcess"}  # So that no process bypasses the MPS server.
    config = sharing.time_slicing_config if sharing else None
    return {TIME_SLICE: config.interval if config else "Default", COMPUTE_MODE: "Default"}
