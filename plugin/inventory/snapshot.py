"""An immutable picture of the node."""

from msgspec import Struct

from plugin.host.driver import Driver
from plugin.model.changes import AnyChange, Switch
from plugin.model.device import Device, DeviceType
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.model.gpu import Binding, Card, Facts
from plugin.model.iommu import Function
from plugin.model.roles import DRA, Role
from plugin.model.xids import Verdict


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


class Gpu(Struct, frozen=True):
    card: Card
    binding: Binding
    role: Role
    names: dict[DeviceType, str]
    facts: Facts | None = None
    pending: bool = False
    """NVML is being asked. Until it answers, `facts` are the last known ones."""
    changes: tuple[AnyChange, ...] = ()
    verdict: Verdict | None = None
    neighbours: tuple[Function, ...] = ()
    obstacle: str = ""
    """Why it cannot be passed through, if it is on VFIO or may be switched."""
    devices: tuple[Device, ...] = ()
    """What it has, or had when NVML last answered."""
    reason: str = ""
    """Why none of them can be used."""
    withheld: str = ""
    """Why they are not on offer, though whoever has one may keep it."""
    pods: tuple[str, ...] = ()
    """The pods that have it from a device plugin."""
    next_role: Role | None = None
    """The role that it will take once it is free."""
    missing_files: tuple[MissingFile, ...] = ()
    unconfirmed: bool = False
    """It is `pending`, and has not answered since we started, or since it was last bound."""
    hidden: bool = False
    """NVML does not list it, and so gives it no index."""

    @property
    def address(self) -> str:
        return self.card.address

    @property
    def switch(self) -> Switch | None:
        return next((change for change in self.changes if isinstance(change, Switch)), None)

    @property
    def nvlinks(self) -> dict[str, int]:
        return self.facts.nvlinks if self.facts else {}

    @property
    def why_not(self) -> str:
        """Why it is not on offer; empty if it is."""
        return str(self.verdict or self.reason or self.withheld)

    @property
    def is_prebound(self) -> bool:
        return self.binding.vfio_ready and not self.switch

    def __str__(self) -> str:
        name = self.names.get(DeviceType.VFIO if self.is_prebound else DeviceType.GPU)
        name = name or next(iter(self.names.values()), None)
        return f"{name} ({self.address})" if name else f"the GPU at {self.address}"

    def require_known(self) -> None:
        if self.pending:
            raise Unavailable(f"{self}: NVML has not answered yet")

    def require_files(self) -> None:
        """They are made in the background, so a call does well to wait."""
        if self.missing_files:
            raise Unavailable(f"{self}: {self.missing_files[0]}")

    def device(self, name: str) -> Device:
        """The device as it exists right now, or an error that says why it does not."""
        self.require_known()
        for device in self.devices:
            if device.name == name and not self.reason:
                return device
        others = ", ".join(device.name for device in self.devices if device.exists)
        reason = self.why_not or f"it is bound to {self.binding.driver}, and has {others or 'none'}"
        raise Busy(f"{name} ({self.address}) is not available: {reason}")


class Snapshot(Struct, frozen=True):
    gpus: dict[str, Gpu] = {}
    driver: Driver | None = None
    names: dict[str, tuple[str, DeviceType]] = {}
    """The address and type behind each name ever given out, on the bus now or not."""

    @property
    def devices(self) -> list[Device]:
        """What DRA lists: the devices on offer, and with a taint those of faulty GPUs."""
        gpus = (gpu for gpu in self.gpus.values() if gpu.role.api == DRA and not gpu.role.exclude)
        return [d for gpu in gpus for d in gpu.devices if d.taint or not gpu.why_not]

    @property
    def settled(self) -> bool:
        return not any(gpu.pending for gpu in self.gpus.values())

    def gpu(self, address: str) -> Gpu:
        if address not in self.gpus:
            raise Busy(f"the GPU at {address} has left the PCI bus; check the node's hardware")
        return self.gpus[address]

    def require_driver(self) -> Driver:
        if self.driver is None:
            raise Busy("the NVIDIA driver is missing; the node's status says where it was sought")
        return self.driver

    def locate(self, name: str) -> tuple[str, DeviceType]:
        if name in self.names:
            return self.names[name]
        parent, is_mig, _ = name.partition("-mig-")
        if is_mig and parent in self.names:
            return self.names[parent][0], DeviceType.MIG
        known = ", ".join(device.name for device in self.devices if device.exists) or "none"
        error = PluginError if self.settled else Unavailable
        raise error(
            f"this node has no device {name!r} (it has: {known}); recreate the claim so that it "
            "is allocated again"
        )
