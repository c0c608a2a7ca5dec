"""What the scenarios of MIG and sharing have in common."""

import json

import pytest

from plugin.model.errors import PluginError
from plugin.sim.sandbox import opaque

DYNAMIC = "--feature-gates=DynamicMIG=true"
ONE_G, TWO_G, THREE_G = "gpu-0-mig-1g10gb-19-0", "gpu-0-mig-2g20gb-14-0", "gpu-0-mig-3g40gb-9-4"


def sliced(interval):
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
    return [opaque("GpuConfig", sharing=sharing)]


def mps(kind="GpuConfig", **fields):
    return [opaque(kind, sharing={"strategy": "MPS", "mpsConfig": fields})]


def roles(node, *entries):
    return f"--node-config={node.put('/etc/gpu-dra.yaml', json.dumps({'gpus': entries}))}"


def hardware(node, position=0):
    return node.hardware.read().gpus[node.addresses[position]]


def layout(node, position=0):
    """Each instance's profile by its first memory slice; None if MIG mode is off."""
    gpu = hardware(node, position)
    assert gpu.mig_pending is None
    return {i.start: i.profile for i in gpu.instances} if gpu.mig_enabled else None


def refusal(sandbox, claim, timeout=45):
    """A claim that only has to wait is refused after a third of the timeout."""
    with pytest.raises(PluginError) as caught:
        sandbox.prepare(claim, timeout=timeout)
    return str(caught.value)


def wait_for_device(sandbox, name):
    sandbox.wait_for(lambda: name in sandbox.devices(), name)


def wait_for_event(sandbox, reason):
    return sandbox.wait_for(lambda: sandbox.events(reason), f"the Event {reason}")[0]


def swap_driver(node, sandbox):
    """The driver's files stay; the module is unloaded and loaded."""
    version = node.hardware.read().driver_version
    node.kernel.unload_nvidia()
    sandbox.wait_for_devices()
    node.load_driver(version)
