"""Reads GPUs, their drivers and their IOMMU groups from sysfs.

These are plain file reads rather than libudev's. While a bind or unbind hangs, reading a device's
`uevent` or `driver_override` hangs with it on some kernels, and libudev reads `uevent` for almost
any question. Nothing here blocks, except `is_unreachable`.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plugin.model.gpu import NVIDIA_VENDOR, Binding, Card, is_vfio_driver
from plugin.model.iommu import Function

_GPU_CLASSES = (0x0300, 0x0302)  # VGA and 3D controllers.
_IORESOURCE_MEM_64 = 0x100000


class Sysfs:
    """A read-only view of the PCI bus and the kernel's modules."""

    def __init__(self, root: Path, product_name: Callable[[int], str | None]) -> None:
        self.root = root
        self._devices = f"{root}/bus/pci/devices"
        self._product_name = product_name
        self._seen: dict[tuple[str, int], Card | None] = {}

    def cards(self) -> list[Card]:
        """The NVIDIA GPUs on the bus, by address. Each function's files are read only once."""
        try:
            with os.scandir(self._devices) as entries:
                present = sorted((entry.name, entry.inode()) for entry in entries)
        except FileNotFoundError:
            return []  # A machine with no PCI bus.
        seen = {}
        for key in present:
            try:
                seen[key] = self._seen[key] if key in self._seen else self._card(key[0])
            except (OSError, ValueError):
                continue  # It is being added or removed; the next scan will tell.
        self._seen = seen
        return [card for card in seen.values() if card]

    def binding(self, address: str) -> Binding:
        link = f"{self._devices}/{address}/driver"
        try:
            driver = os.path.basename(os.readlink(link))
            serial = os.lstat(link).st_ino
        except OSError:
            return Binding(None)
        return Binding(driver, serial, is_vfio_driver(driver) and self._vfio_has(address))

    def neighbours(self, card: Card) -> tuple[Function, ...]:
        """The other functions of its card, and the other members of its IOMMU group."""
        slot = card.address[:-1]
        siblings = [f"{slot}{n}" for n in range(8) if self.has_function(f"{slot}{n}")]
        on_card = {a for a in siblings if self._optional(a, "vendor") == f"{NVIDIA_VENDOR:#06x}"}
        on_card -= {a for a in on_card if self._link(a, "physfn")}
        group = _listdir(f"{self._devices}/{card.address}/iommu_group/devices")
        gpus = {known.address for known in self._seen.values() if known}
        return tuple(
            Function(a, self._link(a, "driver"), a in on_card, a in group, a in gpus)
            for a in sorted({*on_card, *group} - {card.address})
        )

    def iommu_group(self, address: str) -> str | None:
        """Return the group's number. Those of VFIO's no-IOMMU mode isolate nothing, so None."""
        unsafe = self._optional(address, "iommu_group/name") == "vfio-noiommu"
        return None if unsafe else self._link(address, "iommu_group")

    def is_unreachable(self, address: str) -> bool:
        """Whether it has fallen off the bus, and so reads as all ones. This read may block."""
        if self._optional(address, "power/runtime_status") == "suspended":
            return False  # The read would wake it.
        with suppress(OSError), open(f"{self._devices}/{address}/config", "rb", 0) as config:
            return config.read(2) == b"\xff\xff"
        return False

    def has_function(self, address: str) -> bool:
        return os.path.lexists(f"{self._devices}/{address}")

    def has_driver(self, name: str) -> bool:
        return os.path.isdir(f"{self.root}/bus/pci/drivers/{name}")

    def modalias(self, address: str) -> str:
        return self._optional(address, "modalias")

    def virtual_functions(self, address: str) -> int:
        return sum(name.startswith("virtfn") for name in _listdir(f"{self._devices}/{address}"))

    def has_kernel_display(self, address: str) -> bool:
        """Whether nvidia_drm holds the GPU from inside the kernel, as it does with modeset on."""
        with suppress(OSError):
            modeset = Path(f"{self.root}/module/nvidia_drm/parameters/modeset").read_text()
            return modeset.startswith("Y") and bool(self.drm_nodes(address))
        return False

    def device_numbers(self, address: str) -> list[tuple[int, ...]]:
        """The majors and minors of the function's DRM and sound devices."""
        home = Path(self._devices, address)
        files = (*home.glob("drm/*/dev"), *home.glob("sound/*/*/dev"))
        texts = (self._optional(address, str(file.relative_to(home))) for file in files)
        return [tuple(map(int, text.split(":"))) for text in texts if text]

    def drm_nodes(self, address: str) -> list[str]:
        return [f"/dev/dri/{name}" for name in _listdir(f"{self._devices}/{address}/drm")]

    def vfio_cdev(self, address: str) -> str | None:
        """Return the name of its iommufd device, if any. Only such an entry has a `dev` file."""
        names = _listdir(f"{self._devices}/{address}/vfio-dev")
        return next((n for n in names if self._optional(address, f"vfio-dev/{n}/dev")), None)

    def module_version(self) -> str | None:
        """The loaded nvidia module's version; empty if it has none, None if it is not loaded."""
        try:
            return _read(f"{self.root}/module/nvidia/version")
        except OSError:
            return "" if os.path.isdir(f"{self.root}/module/nvidia") else None

    def _vfio_has(self, address: str) -> bool:
        if os.path.isdir(f"{self.root}/class/vfio-dev"):
            return bool(_listdir(f"{self._devices}/{address}/vfio-dev"))
        group = self._link(address, "iommu_group")  # Before Linux 6.1 only groups are shown.
        return group is not None and os.path.exists(f"{self.root}/class/vfio/{group}")

    def _card(self, address: str) -> Card | None:
        if self._number(address, "vendor") != NVIDIA_VENDOR:
            return None
        is_virtual_function = self._link(address, "physfn") is not None
        if self._number(address, "class") >> 8 not in _GPU_CLASSES or is_virtual_function:
            return None
        device_id = self._number(address, "device")
        path = re.search(r"/(pci[0-9a-f]+:.*)/", os.readlink(f"{self._devices}/{address}"))
        numa_node = int(self._optional(address, "numa_node") or -1)
        return Card(
            address,
            device_id,
            product=self._product_name(device_id),
            pci_path=tuple(path[1].split("/")) if path else (),
            numa_node=numa_node if numa_node >= 0 else None,
            iommu_group=self.iommu_group(address),
            addressable_memory=self._addressable_memory(address),
        )

    def _addressable_memory(self, address: str) -> int | None:
        """The 64-bit BARs together, rounded up to a power of two."""
        total = 0
        for line in self._optional(address, "resource").splitlines()[:6]:
            start, end, flags = (int(field, 16) for field in line.split())
            if flags & _IORESOURCE_MEM_64:
                total += end - start + 1
        return 1 << (total - 1).bit_length() if total else None

    def _number(self, address: str, name: str) -> int:
        return int(Path(self._devices, address, name).read_text(), 16)

    def _optional(self, address: str, name: str) -> str:
        try:
            return _read(f"{self._devices}/{address}/{name}")
        except OSError:
            return ""

    def _link(self, address: str, name: str) -> str | None:
        try:
            return os.path.basename(os.readlink(f"{self._devices}/{address}/{name}"))
        except OSError:
            return None


def _read(path: str) -> str:
    """Read a sysfs file, which is one page at most. This is several times quicker than open()."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096).decode().strip()
    finally:
        os.close(descriptor)


def _listdir(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
