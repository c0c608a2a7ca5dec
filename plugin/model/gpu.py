"""The values that describe a GPU, from sysfs and from NVML. The PCI address joins the two."""

import re

from msgspec import Struct

from plugin.model.mig import Mig

NVIDIA_DRIVER = "nvidia"
NVIDIA_VENDOR = 0x10DE
NVSWITCH = "switch"

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])")


def parse_address(text: str) -> str | None:
    """The kernel's spelling of a PCI address, or None if the text is not one.

    NVML and nvidia-smi print an eight-digit domain in upper case, and lspci prints none.
    """
    match = _ADDRESS.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def is_vfio_driver(driver: str | None) -> bool:
    """Whether this is vfio-pci or a variant, which the kernel names `<vendor>_vfio_pci`."""
    name = (driver or "").replace("-", "_")
    return name == "vfio_pci" or name.endswith("_vfio_pci")


class Card(Struct, frozen=True):
    """The PCI properties of a GPU, which stay the same whichever driver is bound to it."""

    address: str
    device_id: int
    product: str | None  # From the PCI ID database.
    pci_path: tuple[str, ...]  # From the root complex down to the bridge above it.
    numa_node: int | None
    iommu_group: str | None
    addressable_memory: int | None

    @property
    def pcie_root(self) -> str | None:
        return self.pci_path[0] if self.pci_path else None


class Binding(Struct, frozen=True):
    """The kernel driver that a PCI function is bound to."""

    driver: str | None
    serial: int = 0
    """Changes with each new binding, so that an unbind and bind between two scans is seen."""
    vfio_ready: bool = False
    """Whether VFIO has the device. The driver link appears earlier, before probe() returns."""


class Facts(Struct, frozen=True, omit_defaults=True):
    """What NVML reports about a GPU. None stands for a query that was unsupported or failed."""

    uuid: str
    minor: int
    product: str | None = None
    brand: str | None = None
    architecture: str | None = None
    compute_capability: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    addressing_mode: str | None = None
    memory: int | None = None
    persistence: bool = False
    mig: Mig = Mig()
    nvlinks: dict[str, int] = {}
    """How many links are up, by the PCI address at their other end or by NVSWITCH."""

    @property
    def is_display_adapter(self) -> bool:
        """Whether this is the display GPU of a DGX Station, which NVIDIA's plugins skip too."""
        return self.product in ("DGX Display", "NVIDIA DGX Display")
