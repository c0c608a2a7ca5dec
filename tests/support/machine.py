"""What the passthrough contract needs of a machine, and the simulator's way of providing it."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from plugin.sim.node import SimNode, h100s


class Binding(NamedTuple):
    driver: str | None
    override: str | None = None


class Machine(ABC):
    """Four GPUs. The first has an audio function, and the last is on vfio-pci by override."""

    sys: Path
    dev: Path
    gpus: list[str]
    sends_uevents: bool
    """Whether a daemon hears of a rebind without looking."""

    @property
    def audio(self) -> str:
        return f"{self.gpus[0][:-1]}1"

    def device(self, address: str) -> Path:
        return self.sys / "bus/pci/devices" / address

    def driver(self, address: str) -> str | None:
        try:
            return (self.device(address) / "driver").readlink().name
        except FileNotFoundError:
            return None

    def binding(self, address: str) -> Binding:
        """On Linux 6.1 this waits for as long as the function hangs."""
        override = (self.device(address) / "driver_override").read_text().strip()
        return Binding(self.driver(address), None if override == "(null)" else override)

    def bindings(self) -> dict[str, Binding]:
        functions = (f"{gpu[:-1]}{number}" for gpu in self.gpus for number in (0, 1))
        return {f: self.binding(f) for f in functions if self.device(f).exists()}

    def group_node(self, address: str) -> str:
        return f"/dev/vfio/{(self.device(address) / 'iommu_group').readlink().name}"

    def nvidia_node(self, address: str) -> str:
        [node] = self.device(address).glob("misc/nvidia*")
        return f"/dev/{node.name}"

    def has_vfio(self) -> bool:
        return (self.sys / "bus/pci/drivers/vfio-pci").exists()

    @abstractmethod
    def rebind(self, address: str, driver: str | None) -> None:
        """Move a function as an administrator would."""

    @abstractmethod
    def set_override(self, address: str, driver: str | None) -> None: ...

    @abstractmethod
    def unload_vfio(self) -> None: ...

    @abstractmethod
    def new_events(self) -> list[str]:
        """The kernel's `bind ADDRESS` and `unbind ADDRESS` events since the last call."""

    @abstractmethod
    def inject(self, fault: str, *addresses: str) -> None:
        """Set which GPUs have `block_remove`, `block_probe` or `fail_probe` on nvidia."""

    @property
    @abstractmethod
    def blocked(self) -> int:
        """How many binds and unbinds hang right now."""

    @abstractmethod
    def is_viable(self, address: str) -> bool:
        """Whether a VM could take the GPU's IOMMU group."""

    @abstractmethod
    def alias(self, node: str) -> AbstractContextManager[str]:
        """Another device file for the same device, as a container would have."""

    @abstractmethod
    def holding(self, node: str, name: str) -> AbstractContextManager[str]:
        """Have a process keep a device file open. Gives the words that an error has for that."""

    @abstractmethod
    def running_vm(self, address: str) -> AbstractContextManager[object]:
        """Use a GPU through VFIO."""


class SimMachine(Machine):
    sends_uevents = False

    def __init__(self, root: Path) -> None:
        gpus = h100s(4, prebound=[3])
        gpus[0].audio = True
        self.node = SimNode.build(root, gpus)
        self._kernel = self.node.kernel
        self.sys, self.dev, self.gpus = self._kernel.sys, self._kernel.dev, self.node.addresses
        self._events_seen = len(self.node.hardware.logged("uevents"))

    def rebind(self, address, driver):
        self.node.rebind(address, driver)

    def set_override(self, address, driver):
        self._kernel.set_override(address, driver)

    def unload_vfio(self):
        for folder in ("bus/pci/drivers/vfio-pci", "module/vfio_pci", "class/vfio-dev"):
            shutil.rmtree(self.sys / folder)
        shutil.rmtree(self.dev / "vfio")

    def new_events(self):
        events = self.node.hardware.logged("uevents")[self._events_seen :]
        self._events_seen += len(events)
        return events

    def inject(self, fault, *addresses):
        self._kernel.inject(fault, *addresses)

    @property
    def blocked(self):
        return self._kernel.blocked

    def is_viable(self, address):
        return self._kernel.is_viable(address)

    @contextmanager
    def alias(self, node) -> Iterator[str]:
        os.link(self.dev / Path(node).name, self.dev / "alias")
        yield "/dev/alias"

    @contextmanager
    def holding(self, node, name) -> Iterator[str]:
        with self.node.holding(node, pid=4711, name=name):
            yield f"process 4711 ({name}) has {self.node.root}{node} open"

    def running_vm(self, address):
        return self.holding(self.group_node(address), "qemu")
