"""What a step is. CONTRIBUTING.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from cdi.root import Root
from cdi.spec import Edits
from plugin.claims.changelog import ChangeLog
from plugin.claims.plan import ClaimPlan, PlannedDevice
from plugin.config.settings import Settings
from plugin.host.children import StillRunning
from plugin.host.nvml.client import Nvml
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.host.tools import Tools
from plugin.inventory.inventory import Inventory
from plugin.model.changes import HardwareChange
from plugin.model.errors import PluginError
from plugin.runtime.threads import in_parallel
from plugin.runtime.timing import Deadline

if TYPE_CHECKING:
    from plugin.kube.api import Api


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """All that a step may use. Every step gets the same, so that none needs wiring of its own."""

    settings: Settings
    changes: ChangeLog
    inventory: Inventory
    nvml: Nvml
    tools: Tools
    host: Root
    sysfs: Sysfs
    proc: Proc
    api: Callable[[], "Api"]
    """Raises NoCredentials where there are none, as is usual for `nvidia-device-plugin`."""


class Step(ABC):
    """One kind of work on hardware. `apply` and `undo` are called with the GPUs' locks held."""

    kinds: ClassVar[tuple[type[HardwareChange], ...]]
    """The changes that it records, in the order in which it makes them."""

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self.changes = context.changes
        self.inventory = context.inventory

    @abstractmethod
    def is_needed(self, plan: ClaimPlan) -> bool:
        """Whether the plan asks for anything of this kind."""

    @abstractmethod
    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        """Record, and then make, whatever the plan lacks. A repeated prepare calls it again."""

    @abstractmethod
    def undo(self, address: str, change: Any, deadline: Deadline) -> None:
        """Must be safe however far the change got, and if someone else has since overruled it.

        A change that spans GPUs is undone once, with the address and the lock of one of them.
        """

    def review(self, plan: ClaimPlan) -> ClaimPlan:
        """Refuse a new plan, or add to it, before anything is changed."""
        return plan

    def check_compatible(self, plan: ClaimPlan, other: ClaimPlan) -> None:
        """Refuse a new plan that conflicts with another claim on one of its GPUs."""
        return

    def container_edits(self, plan: ClaimPlan, device: PlannedDevice) -> Edits:
        """What a container needs besides the device itself, such as `Edits(env=("A=b",))`.

        It is asked for each held device whenever the spec is written, if the step is needed.
        """
        return Edits()

    def is_cheap_to_retry(self, error: Exception) -> bool:
        """Whether an undo that failed so may be tried again with no back-off."""
        return False

    def call_nvml(self, call: str, address: str, deadline: Deadline, **arguments: object) -> Any:
        """Make one of the calls in `plugin.host.nvml.calls` in the GPU's worker."""
        library = self.inventory.snapshot.require_driver().nvml_library
        return self.context.nvml.call(library, call, address, deadline, **arguments)


def for_each_gpu(devices: Collection[PlannedDevice], act: Callable[[PlannedDevice], None]) -> None:
    """Act on GPUs side by side, since eight in turn would not fit in the kubelet's deadline."""

    def on_one(address: str) -> None:
        for device in devices:
            if device.address == address:
                with errors_about(device):
                    act(device)

    in_parallel(on_one, dict.fromkeys(device.address for device in devices))


@contextmanager
def errors_about(device: PlannedDevice) -> Iterator[None]:
    """Name the device in any error."""
    try:
        yield
    except StillRunning as error:
        advice = "it recovers by itself when that ends, or else reboot the node"
        raise PluginError(f"{error}; {advice}").about(device) from error
    except PluginError as error:
        error.about(device)
        raise
