"""Settings and GPUs as plain values, for tests of the rules about what is on offer."""

import os
from unittest.mock import patch

from msgspec.structs import replace

from plugin.cli import device_plugin
from plugin.inventory.availability import Circumstances, decide_availability
from plugin.inventory.devices import list_devices
from plugin.inventory.snapshot import GpuSnapshot, NvmlState, Snapshot
from plugin.model.device import DeviceType
from plugin.model.gpu import Binding, Card, Facts
from plugin.model.mig import Instance, Mig, Placement, Profile
from plugin.model.roles import DEVICE_PLUGIN, Role

_PROFILES = ("1g.10gb", "1g.10gb+me", "3g.40gb")


def settings(*argv, **environ):
    """What `nvidia-device-plugin` would run with."""
    with (
        patch.dict(os.environ, environ, clear=True),
        patch("plugin.runtime.logs.configure"),
        patch.object(device_plugin, "serve_and_exit") as serve,
    ):
        device_plugin.run("nvidia-device-plugin", list(argv))
    return serve.call_args.args[0]


def card(number, *, product="GH100 [H100 SXM5 80GB]", path=(), numa=0):
    return Card(f"0000:{number:02x}:00.0", 0x2330, product, path, numa, str(number), None)


def gpu(number, *, driver="nvidia", mig=None, role=None, **fields):
    """GPU-<number>. `mig` turns that mode on, and names the profiles of its instances."""
    profiles = tuple(Profile(n, name, 1, (), {}) for n, name in enumerate(_PROFILES))
    instances = tuple(
        Instance(Placement(_PROFILES.index(name), n, 1), n + 1, uuid=f"MIG-{number}-{n}", index=n)
        for n, name in enumerate(mig or ())
    )
    facts = Facts(
        f"GPU-{number}", number, mig=Mig(mig is not None, mig is not None, profiles, instances)
    )
    binding = Binding(driver, vfio_ready=driver == "vfio-pci")
    role = Role(**{"api": DEVICE_PLUGIN, **(role or {})})
    nvml = NvmlState.ANSWERED if driver == "nvidia" else NvmlState.NOT_ASKED
    names = {DeviceType.GPU: f"gpu-{number}", DeviceType.VFIO: f"gpu-vfio-{number}"}
    return GpuSnapshot(
        card(number), binding, role, names, **{"facts": facts, "nvml": nvml, **fields}
    )


def snapshot(*gpus, device_plugin, **circumstances):
    """These GPUs with their devices and availability, as a scan would give them."""
    gpus = [replace(g, devices=list_devices(g, None, iommufd=False, nvlink=None)) for g in gpus]
    decided = decide_availability(gpus, Circumstances(device_plugin, **circumstances))
    return Snapshot({g.address: g for g in decided}, device_plugin=device_plugin)
