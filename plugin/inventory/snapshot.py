"""An immutable picture of the node, as one scan found it."""

from enum import Enum, auto

from msgspec import Struct

from plugin.compat import old_names
from plugin.config.settings import DevicePluginSettings
from plugin.host.driver import Driver
from plugin.model.availability import Availability, Reason
from plugin.model.changes import HardwareChange
from plugin.model.device import Device, DeviceType
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.model.fault import Fault
from plugin.model.gpu import NVIDIA_DRIVER, Binding, Card, Facts
from plugin.model.iommu import Function
from plugin.model.roles import DRA, Role

__getattr__ = old_names(__name__)


class MissingFile(Struct, frozen=True):
    """A device file that a container would need."""

    path: str
    host_path: str
    modprobe_flags: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.host_path} does not exist; run `nvidia-modprobe "
            f"{' '.join(self.modprobe_flags)}` on the host at boot, or set --nvidia-dev-root"
        )


class NvmlState(Enum):
    """How far NVML has got with describing a GPU."""

    NOT_ASKED = auto()
    """The GPU is not on the nvidia driver, or is excluded."""
    NO_LIBRARY = auto()
    FIRST_QUERY = auto()
    """NVML is being asked, and has not answered since we started or the GPU was last bound."""
    REPEAT_QUERY = auto()
    """NVML has answered, and is being asked again after a change."""
    ANSWERED = auto()
    FAILED = auto()
    UNLISTED = auto()
    """NVML does not list the GPU, and so gives it no index."""


class GpuSnapshot(Struct, frozen=True):
    """What a scan observed about one GPU, and the `availability` that follows from it all."""

    card: Card
    binding: Binding
    role: Role
    names: dict[DeviceType, str]
    facts: Facts | None = None
    """NVML's last answer, which may be from an earlier boot."""
    nvml: NvmlState = NvmlState.NOT_ASKED
    nvml_error: str = ""
    changes: tuple[HardwareChange, ...] = ()
    fault: Fault | None = None
    neighbours: tuple[Function, ...] = ()
    obstacle: str = ""
    """Why it cannot be passed through, if it is on VFIO or may be rebound on demand."""
    pods: tuple[str, ...] = ()
    """The pods that have it from a device plugin."""
    next_role: Role | None = None
    """The role that it will take once it is free."""
    missing_files: tuple[MissingFile, ...] = ()
    devices: tuple[Device, ...] = ()
    """What it has, or had when NVML last answered."""
    availability: Availability = Availability()

    @property
    def address(self) -> str:
        return self.card.address

    @property
    def rebind(self) -> HardwareChange | None:
        """Our change that takes it from the nvidia driver, however far that has got."""
        return next((change for change in self.changes if change.unbinds_gpu), None)

    @property
    def is_prebound(self) -> bool:
        """Whether someone else has put it on VFIO."""
        return self.binding.vfio_ready and not self.rebind

    @property
    def is_on_nvidia(self) -> bool:
        """Whether the nvidia driver has it, and we are not about to take it away."""
        return self.binding.driver == NVIDIA_DRIVER and not self.rebind

    @property
    def awaits_nvml(self) -> bool:
        return self.nvml in (NvmlState.FIRST_QUERY, NvmlState.REPEAT_QUERY)

    @property
    def has_current_facts(self) -> bool:
        """Whether we serve it, and `facts` are true now. An old minor may be another GPU's."""
        return self.nvml == NvmlState.ANSWERED and self.availability.is_usable

    @property
    def nvlinks(self) -> dict[str, int]:
        return self.facts.nvlinks if self.facts else {}

    def __str__(self) -> str:
        name = self.names.get(DeviceType.VFIO if self.is_prebound else DeviceType.GPU)
        name = name or next(iter(self.names.values()), None)
        return f"{name} ({self.address})" if name else f"the GPU at {self.address}"

    def require_answer(self) -> None:
        if self.awaits_nvml:
            raise Unavailable("NVML has not answered yet").about(self)

    def require_files(self) -> None:
        """Missing ones are made in the background, so a call does well to wait."""
        if self.missing_files:
            raise Unavailable(str(self.missing_files[0])).about(self)

    def require_usable(self, name: str) -> None:
        """Raise, in the name of one of its devices, unless containers can have this GPU."""
        self.require_answer()
        if not self.availability.is_usable:
            raise self.refusal(name, self.availability.message)

    def require_device(self, name: str) -> Device:
        """The device as it is right now, or an error that says why there is none."""
        self.require_usable(name)
        if device := self.find_device(name):
            return device
        others = ", ".join(device.name for device in self.devices if device.exists) or "none"
        found = f"it is bound to {self.binding.driver}, and has {others}"
        raise self.refusal(name, self.availability.message or found)

    def find_device(self, name: str) -> Device | None:
        return next((device for device in self.devices if device.name == name), None)

    def refusal(self, name: str, why: str) -> Busy:
        return Busy(why).about(f"{name} ({self.address})", " is not available: ")


class Snapshot(Struct, frozen=True):
    """Every GPU on the bus, by address, and what they were judged by."""

    gpus: dict[str, GpuSnapshot] = {}
    driver: Driver | None = None
    names: dict[str, tuple[str, DeviceType]] = {}
    """The address and type behind each name ever given out, on the bus now or not."""
    device_plugin: DevicePluginSettings | None = None
    """None while the device plugin's configuration file has never been good."""
    server_keeps_counters: bool = True
    """If not, only the devices that exist can be published."""
    module_version: str | None = None

    @property
    def dra_gpus(self) -> list[GpuSnapshot]:
        return [gpu for gpu in self.gpus.values() if gpu.role.is_served_by(DRA)]

    @property
    def devices(self) -> list[Device]:
        """What DRA hands its publisher: the devices on offer, and with a taint the faulty ones.

        The publisher itself leaves out those that need a feature which the API server lacks.
        """
        wanted = (Reason.AVAILABLE, Reason.COUNTERS_DROPPED)
        return [
            device
            for gpu in self.dra_gpus
            for device in gpu.devices
            if device.taint or gpu.availability.reason in wanted
        ]

    @property
    def is_complete(self) -> bool:
        """Whether NVML has answered, or failed, for every GPU that it was asked about."""
        return not any(gpu.awaits_nvml for gpu in self.gpus.values())

    settled = is_complete  # Its old name.

    def gpu(self, address: str) -> GpuSnapshot:
        if address not in self.gpus:
            raise Busy(f"the GPU at {address} has left the PCI bus; check the node's hardware")
        return self.gpus[address]

    def require_driver(self) -> Driver:
        if self.driver is None:
            raise Busy("the NVIDIA driver is missing; the node's status says where it was sought")
        return self.driver

    def locate(self, name: str) -> tuple[str, DeviceType]:
        """The address and type of the device with this name."""
        if name in self.names:
            return self.names[name]
        parent, is_mig, _ = name.partition("-mig-")
        if is_mig and parent in self.names:
            return self.names[parent][0], DeviceType.MIG
        known = ", ".join(device.name for device in self.devices if device.exists) or "none"
        error = PluginError if self.is_complete else Unavailable
        raise error(
            f"this node has no device {name!r} (it has: {known}); recreate the claim so that it "
            "is allocated again"
        )
