"""What a container gets through the device-plugin API."""

import re
import threading
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cdi import spec as cdi
from cdi.files import ensure_content
from plugin.claims.edits import DeviceEdits
from plugin.config.settings import DevicePluginSettings
from plugin.deviceplugin.resources import Unit
from plugin.host.driver import Driver
from plugin.model.errors import PluginError
from plugin.model.opaque import Iommu

VENDOR = "k8s.device-plugin.nvidia.com"
_LIST_FOLDER = "/var/run/nvidia-container-devices"


@dataclass
class ContainerResponse:
    """The answer to Allocate for one container."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    """Read-only; by the path in the container, as are `nodes`."""
    nodes: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_ids: list[str] = field(default_factory=list)


class ResponseBuilder:
    """Builds each answer by the device list strategies, and writes the CDI specs."""

    def __init__(self, edits: DeviceEdits) -> None:
        self._edits = edits
        self._writing = threading.Lock()

    def for_vm(self, resource: str, units: Sequence[Unit]) -> ContainerResponse:
        """KubeVirt finds the addresses in a variable that is named after the resource."""
        variable = "PCI_RESOURCE_" + re.sub(r"[./]", "_", resource.upper())
        edits = sum(
            (self._edits.vfio(u.gpu, Iommu(enable_api_device=True)) for u in units), cdi.Edits()
        )
        env = {variable: ",".join(unit.gpu.address for unit in units)}
        return ContainerResponse(env | {"NVIDIA_VISIBLE_DEVICES": "void"}, nodes=_paths(edits))

    def for_container(
        self, units: Sequence[Unit], driver: Driver, settings: DevicePluginSettings
    ) -> ContainerResponse:
        """Raises if a device file is missing. Call `write_specs` too, before answering."""
        strategies, names = settings.device_list_strategy, [_name(u, settings) for u in units]
        edits = sum((self._edits.gpu(u.gpu, driver, u.instance) for u in units), driver.shared)
        extras = self._extras(driver, settings)
        response = ContainerResponse({f"NVIDIA_{name.upper()}": "enabled" for name in extras})

        ids = [f"{VENDOR}/gpu={name}" for name in names]
        ids += [f"{VENDOR}/{name}=all" for name, found in extras.items() if found != cdi.Edits()]
        if "cdi-cri" in strategies:
            response.cdi_ids = ids
        if "cdi-annotations" in strategies:
            key = f"{settings.cdi_annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"
            response.annotations[key] = ",".join(ids)
        if "envvar" in strategies:
            response.env["NVIDIA_VISIBLE_DEVICES"] = ",".join(names)
        if "volume-mounts" in strategies:
            response.env["NVIDIA_VISIBLE_DEVICES"] = _LIST_FOLDER
            response.mounts = {f"{_LIST_FOLDER}/{name}": "/dev/null" for name in names}
        if settings.passes_device_files:
            response.nodes = _paths(edits)
        return response

    def write_specs(
        self, units: Collection[Unit], driver: Driver | None, settings: DevicePluginSettings
    ) -> None:
        """One spec for all GPUs, since a container that restarts is not allocated again."""
        if not settings.uses_cdi:
            return
        devices: dict[str, cdi.Edits] = {}
        for unit in units:
            if driver and unit.gpu.has_current_facts:
                with suppress(PluginError):  # Allocate says why, should anyone ask for it.
                    edits = self._edits.gpu(unit.gpu, driver, unit.instance)
                    devices |= dict.fromkeys([unit.uuid, unit.index], edits)
        with self._writing:
            common = driver.edits + driver.shared if driver else cdi.Edits()
            _write(settings, "gpu", devices, common)
            if driver is None:
                return
            for name, edits in self._extras(driver, settings).items():
                _write(settings, name, {"all": edits} if edits != cdi.Edits() else {}, cdi.Edits())

    def _extras(self, driver: Driver, settings: DevicePluginSettings) -> dict[str, cdi.Edits]:
        names = (n for n in ("gdrcopy", "gds", "mofed") if getattr(settings, f"{n}_enabled"))
        return {name: self._edits.extra(name, driver) for name in names}


def _write(
    settings: DevicePluginSettings, kind: str, devices: dict[str, cdi.Edits], common: cdi.Edits
) -> None:
    path = settings.cdi_root / f"{VENDOR}-{kind}.json"
    listed = tuple(cdi.Device(name, edits) for name, edits in devices.items())
    try:
        if listed:
            ensure_content(path, cdi.Spec(cdi.VERSION, f"{VENDOR}/{kind}", listed, common).encode())
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise PluginError(f"cannot write {path}: {error.strerror}; check the disk") from error


def _name(unit: Unit, settings: DevicePluginSettings) -> str:
    return unit.index if settings.device_id_strategy == "index" else unit.uuid


def _paths(edits: cdi.Edits) -> dict[str, str]:
    return {node.path: node.host_path for node in edits.device_nodes}
