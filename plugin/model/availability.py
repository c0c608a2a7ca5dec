"""Whether a GPU can be given out. Both APIs, the metrics and the commands go by this alone."""

from enum import StrEnum

from msgspec import Struct


class State(StrEnum):
    """What can be done with a GPU."""

    AVAILABLE = "available"
    WITHHELD = "withheld"
    """Nobody new gets it, but whoever has it keeps it."""
    UNUSABLE = "unusable"
    """None of its devices can be put in a container."""


class Reason(StrEnum):
    """Why a GPU is in its state. `devices -o json` and the metrics show these spellings."""

    AVAILABLE = "Available"
    UNHEALTHY = "Unhealthy"
    EXCLUDED = "Excluded"
    DRIVER_MISSING = "DriverMissing"
    WRONG_DRIVER = "WrongDriver"
    NVML_PENDING = "NvmlPending"
    NVML_FAILED = "NvmlFailed"
    PASSTHROUGH_BLOCKED = "PassthroughBlocked"
    UNDO_PENDING = "UndoPending"
    API_NOT_SERVED = "ApiNotServed"
    HELD_BY_POD = "HeldByPod"
    HELD_BY_PLUGIN = "HeldByPlugin"
    NO_MIG_INSTANCES = "NoMigInstances"
    MIG_LAYOUT_DIFFERS = "MigLayoutDiffers"
    COUNTERS_DROPPED = "CountersDropped"
    CONFIG_UNREAD = "ConfigUnread"
    DEVICE_FILE_MISSING = "DeviceFileMissing"
    SCAN_STALLED = "ScanStalled"


class Availability(Struct, frozen=True):
    """One state, one reason and one message. `plugin.inventory.availability` decides them."""

    state: State = State.AVAILABLE
    reason: Reason = Reason.AVAILABLE
    message: str = ""
    """The cause and the way out, to follow "gpu-0 is not on offer: ". Empty if it is on offer."""

    @property
    def is_available(self) -> bool:
        return self.state == State.AVAILABLE

    @property
    def is_usable(self) -> bool:
        return self.state != State.UNUSABLE

    @property
    def is_healthy(self) -> bool:
        """Whether it works for a pod that has it."""
        return self.is_usable and self.reason != Reason.UNHEALTHY
