"""The DRA driver `gpu.nvidia.com`: what the DRA layer needs to know of GPUs and claims."""

from collections.abc import Iterator

from plugin.claims.manager import ClaimManager
from plugin.dra.driver import PreparedDevice
from plugin.dra.slices import Features
from plugin.inventory.inventory import Inventory
from plugin.model import DRIVER_NAME
from plugin.model.claim_ref import ClaimRef
from plugin.model.slice_device import SliceDevice
from plugin.runtime.status import Problem
from plugin.runtime.timing import Deadline


class GpuDriver:
    """Implements `plugin.dra.driver.Driver` on the inventory and the claim manager."""

    name = DRIVER_NAME

    def __init__(self, inventory: Inventory, claims: ClaimManager) -> None:
        self._inventory = inventory
        self._claims = claims

    def devices(self) -> list[SliceDevice]:
        return [device.for_slice() for device in self._inventory.snapshot.devices]

    def is_discovering(self) -> bool:
        return not self._inventory.snapshot.is_complete

    def prepare(self, claim: ClaimRef, deadline: Deadline) -> list[PreparedDevice]:
        return self._claims.prepare(claim, deadline)

    def unprepare(self, claim: ClaimRef, deadline: Deadline) -> None:
        self._claims.unprepare(claim.uid, deadline)

    def health(self) -> dict[str, str]:
        """What is wrong with each device; an empty text if it works for the pod that has it."""
        return {
            device.name: "" if gpu.availability.is_healthy else gpu.availability.message
            for gpu in self._inventory.snapshot.dra_gpus
            for device in gpu.devices
        }

    def feature_problems(self, features: Features) -> Iterator[Problem]:
        """What the GPUs' roles ask for, and this API server cannot keep."""
        devices = self._inventory.snapshot.devices
        if not features.counters and any(device.counter_set for device in devices):
            yield Problem(
                "DynamicMigOff",
                "the API server drops counters, so only the devices that exist are on offer; turn "
                "on its gate DRAPartitionableDevices",
            )
        if not features.shares and any(device.shares is not None for device in devices):
            yield Problem(
                "SharesOff",
                "the API server drops shares, so each device goes to one claim; turn on its gate "
                "DRAConsumableCapacity",
            )
