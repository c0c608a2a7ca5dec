"""Chooses and loads the VFIO driver for a PCI function."""

import os
import platform
from fnmatch import fnmatchcase

from cdi.root import Root
from plugin.host.children import run_child
from plugin.host.sysfs import Sysfs
from plugin.model.errors import PluginError
from plugin.model.gpu import is_vfio_driver
from plugin.runtime.timing import Deadline

_ALIAS = "alias vfio_pci:"


class VfioModules:
    """Finds the VFIO module that best fits a PCI function, and loads it on the host."""

    def __init__(self, host: Root, sysfs: Sysfs) -> None:
        self._host = host
        self._sysfs = sysfs

    def driver_for(self, address: str, deadline: Deadline) -> str:
        """Load the function's VFIO module if need be, and return its driver's name in sysfs."""
        module = self._best_module(self._sysfs.modalias(address).removeprefix("pci:"))
        if not self._loaded_driver(module):
            # The host's own modprobe knows its modules' compression and its options for them.
            argv = ["chroot", self._host.view, "modprobe", module]
            run_child(f"`modprobe {module}` on the host", argv, deadline)
        if driver := self._loaded_driver(module):
            return driver
        raise PluginError(f"the module {module} did not register a driver; load it on the host")

    def _best_module(self, modalias: str) -> str:
        """Prefer a variant driver, whose alias names the device, to vfio-pci's wildcards."""
        table = os.fsdecode(self._host.read(f"/lib/modules/{platform.release()}/modules.alias"))
        aliases = (
            line[len(_ALIAS) :].split() for line in table.splitlines() if line.startswith(_ALIAS)
        )
        fitting = [
            (pattern.count("*"), module)
            for pattern, module in (fields for fields in aliases if len(fields) == 2)
            if fnmatchcase(modalias, pattern) and is_vfio_driver(module)
        ]
        return min(fitting, default=(0, "vfio-pci"))[1]

    def _loaded_driver(self, module: str) -> str | None:
        spellings = (module.replace("-", "_"), module.replace("_", "-"))
        return next(filter(self._sysfs.has_driver, spellings), None)
