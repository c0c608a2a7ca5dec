"""Looks up product names in the PCI ID database, for GPUs that NVML cannot see."""

import re
from collections.abc import Sequence

from cdi.root import Root

_DATABASES = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")


class PciIds:
    """A cache of NVIDIA's product names from the first `pci.ids` file that has each."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self._roots = roots
        self._names: dict[int, str | None] = {}

    def product_name(self, device_id: int) -> str | None:
        if device_id not in self._names:
            self._names[device_id] = self._look_up(device_id)
        return self._names[device_id]

    def _look_up(self, device_id: int) -> str | None:
        entry = re.compile(rb"\n10de .*\n(?:[\t#].*\n)*?\t%04x +(.*)" % device_id)
        for root in self._roots:
            for database in _DATABASES:
                if match := entry.search(root.read(database)):
                    return match[1].decode(errors="replace")
        return None
