"""The two settings of a whole GPU that sharing needs: its time slice and its compute mode."""

import logging
import re

from plugin.claims.journal import Journal, for_each_gpu
from plugin.claims.plan import Grant, Plan
from plugin.host.children import checked
from plugin.host.nvml.client import Nvml
from plugin.host.tools import Tools
from plugin.inventory.inventory import Inventory
from plugin.model.changes import Change, Setting
from plugin.model.claim import ClaimRef
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

TIME_SLICE, COMPUTE_MODE = "time slice", "compute mode"
_INTERVALS = ("Default", "Short", "Medium", "Long")
_MODES = ("Default", "ExclusiveThread", "Prohibited", "ExclusiveProcess")


class Tuner:
    kinds: tuple[type[Change], ...] = (Setting,)

    def __init__(self, journal: Journal, inventory: Inventory, nvml: Nvml, tools: Tools) -> None:
        self._journal = journal
        self._inventory = inventory
        self._nvml = nvml
        self._tools = tools

    def apply(self, plan: Plan, deadline: Deadline) -> None:
        def tune(grant: Grant) -> None:
            assert grant.sharing
            self._inventory.settled_gpu(grant.address, deadline).device(grant.allocation.device)
            if grant.mps:  # So that no process gets at the GPU but through the MPS server.
                wanted = {COMPUTE_MODE: "ExclusiveProcess"}
            else:
                config = grant.sharing.time_slicing_config
                wanted = {
                    TIME_SLICE: config.interval if config else "Default",
                    COMPUTE_MODE: "Default",
                }
            for name, value in wanted.items():
                self._ensure(grant.address, name, value, plan.claim.ref, deadline)

        for_each_gpu([grant for grant in plan.held if grant.sharing and not grant.placement], tune)

    def undo(self, address: str, change: Setting, deadline: Deadline) -> None:
        in_force = self._journal.is_in_force(address, change)
        if in_force and self._read(address, change.name, deadline) == change.value:
            self._write(address, change.name, change.before, deadline)

    def _ensure(
        self, address: str, name: str, value: str, claim: ClaimRef, deadline: Deadline
    ) -> None:
        current = self._read(address, name, deadline)
        if current is None:
            if value == "Default":
                return
            raise PluginError(f"it cannot set its {name} to {value}; remove timeSlicingConfig")
        ours = self._journal.find(address, Setting, name)
        if ours and self._journal.is_in_force(address, ours) and current == ours.value == value:
            self._journal.join(address, ours, claim)
        elif current != value:
            change = self._journal.begin(
                address, Setting(name=name, before=current, value=value), claim
            )
            self._write(address, name, value, deadline)
            self._journal.finish(address, change)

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
        library = self._inventory.snapshot.require_driver().nvml_library
        return int(self._nvml.call(library, "compute_mode", address, deadline, mode=mode))

    def _policy(self, address: str, flag: str, deadline: Deadline) -> str:
        """NVML has no public call for the time slice. The worker keeps nvidia-smi to this GPU."""
        driver = self._inventory.snapshot.require_driver()
        words = ["compute-policy", "-i", address, flag]
        argv = [self._tools.program(driver.files, "nvidia-smi"), *words]
        env = self._tools.environment(driver.files) | {"LC_ALL": "C"}
        ran = self._nvml.call(driver.nvml_library, "run", address, deadline, argv=argv, env=env)
        return checked(f"`nvidia-smi {' '.join(words)}`", ran["status"], ran["output"])
