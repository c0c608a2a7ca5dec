"""What the parts of the passthrough contract have in common."""

import re
import signal

import pytest

from plugin.model.errors import PluginError
from plugin.sim.sandbox import opaque
from tests.support.machine import Binding
from tests.support.traces import leftovers
from tests.support.writes import Writes

DEVICES = frozenset({"gpu-0", "gpu-1", "gpu-2", "gpu-vfio-3"})
ON_VFIO = Binding("vfio-pci", "vfio-pci")
HANG_SECONDS = "5"
"""For --rebind-timeout. Every hang is waited out, yet no sound write may take this long."""


class Contract:
    """Subclass this where two fixtures exist: a `machine`, and a `sandbox` on it, not started."""

    @pytest.fixture(autouse=True)
    def writes(self, sandbox):
        sandbox.environment["PASSTHROUGH"] = "on-demand"
        return Writes(sandbox)


def start(sandbox, devices=DEVICES):
    """Start a daemon, and wait until it has itself published exactly these devices."""
    for stale in sandbox.slices():
        sandbox.api.objects.delete("resourceslices", stale["metadata"]["name"])
    sandbox.start()
    sandbox.wait_for_devices(*devices)


def restart(sandbox, devices=DEVICES, by=signal.SIGKILL):
    sandbox.stop(by)
    start(sandbox, devices)


def vm_claim(sandbox, *devices, name="vm", **iommu):
    config = opaque("VfioDeviceConfig", "gpu", **({"iommu": iommu} if iommu else {}))
    return sandbox.allocate(name, *devices, config=[config])


def refusal(sandbox, claim, timeout=45):
    """The error that prepare answers with. What is worth retrying takes a third of `timeout`."""
    timeout = min(45, timeout * getattr(sandbox, "slowness", 1))
    with pytest.raises(PluginError, match=f"^{re.escape(f'claim {claim}')}: ") as raised:
        sandbox.prepare(claim, timeout=timeout)
    return str(raised.value)


def wait_until_restored(machine, sandbox, before):
    """Every function is as it was, every device is on offer, and no claim has left a trace."""
    sandbox.wait_for(lambda: machine.bindings() == before, f"the bindings {before}")
    sandbox.wait_for_devices(*DEVICES)
    assert leftovers(sandbox) == []
