"""What a DRA driver has to provide. The rest of this package serves any such driver."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from plugin.model.claim_ref import ClaimRef
from plugin.model.slice_device import SliceDevice
from plugin.runtime.timing import Deadline


class PreparedDevice(Struct, frozen=True):
    """What the kubelet is told about one device of a claim."""

    request: str
    name: str
    cdi_ids: list[str]
    share_id: str | None = None


class Driver(Protocol):
    """Its methods are called from several threads. A PluginError reaches the pod's events."""

    @property
    def name(self) -> str:
        """Such as `gpu.nvidia.com`."""

    def devices(self) -> Sequence[SliceDevice]:
        """What to publish now. It must not block. Call `DraPlugin.wake` when it changes."""

    def is_discovering(self) -> bool:
        """Whether `devices` is about to grow. A start then waits a little, to publish once."""

    def prepare(self, claim: ClaimRef, deadline: Deadline) -> Sequence[PreparedDevice]:
        """Must be safe to repeat."""

    def unprepare(self, claim: ClaimRef, deadline: Deadline) -> None:
        """Must be safe to repeat, and for a claim that was never prepared."""
