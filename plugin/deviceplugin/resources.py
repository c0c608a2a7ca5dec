"""What the device-plugin API offers: extended resources, and the units that each is counted in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct

from plugin.config.plugin_config import VENDOR_PREFIX
from plugin.inventory.availability import has_container_units
from plugin.inventory.snapshot import GpuSnapshot, NvmlState, Snapshot
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.mig import Instance
from plugin.model.roles import DEVICE_PLUGIN
from plugin.runtime.status import Problem

GPU_RESOURCE = f"{VENDOR_PREFIX}gpu"


class Unit(Struct, frozen=True):
    """A GPU or a MIG instance. Its replicas are one unit under several ids."""

    gpu: GpuSnapshot
    uuid: str
    """For a pre-bound GPU, its PCI address."""
    index: str = ""
    instance: Instance | None = None

    @property
    def healthy(self) -> bool:
        """Whether Allocate would succeed. The kubelet fails a pod for good if it does not."""
        return self.gpu.availability.is_available


class Resource(Struct, frozen=True):
    """One extended resource, such as `nvidia.com/gpu`."""

    units: dict[str, Unit]
    """By device id."""
    replicated: bool = False


def list_resources(snapshot: Snapshot) -> dict[str, Resource]:
    """By name. A GPU that is not available is listed as unhealthy, unless it fits no resource."""
    if (settings := snapshot.device_plugin) is None:
        return {}
    gpus = snapshot.gpus.values()
    # NVML counts the GPUs that it can see, in the order of their addresses.
    counted = [
        g for g in gpus if g.binding.driver == NVIDIA_DRIVER and g.nvml != NvmlState.UNLISTED
    ]
    indexes = {gpu.address: str(index) for index, gpu in enumerate(counted)}
    for_vms: dict[str, dict[str, Unit]] = defaultdict(dict)
    for_containers: dict[str, dict[str, Unit]] = defaultdict(dict)
    for gpu in gpus:
        if _is_for_vms(gpu):
            for_vms[vfio_resource(gpu)][gpu.address] = Unit(gpu, gpu.address)
        elif has_container_units(gpu, gpus, settings.mig_strategy):
            for name, unit in _units(gpu, indexes.get(gpu.address, ""), settings.mig_strategy):
                for_containers[name][unit.uuid] = unit

    resources = {name: Resource(units) for name, units in for_vms.items()}
    for name, units in for_containers.items():
        if count := settings.replication.replicas.get(name):
            replicas = {f"{uuid}::{n}": unit for uuid, unit in units.items() for n in range(count)}
            shared_name = f"{name}.shared" if settings.replication.rename else name
            resources[shared_name] = Resource(replicas, replicated=True)
        else:
            resources[name] = Resource(units)
    return resources


def start_problems(snapshot: Snapshot, resources: Mapping[str, Resource]) -> Iterator[Problem]:
    """The node is not ready while its first resource is still to come."""
    ours = (g for g in snapshot.gpus.values() if g.role.is_served_by(DEVICE_PLUGIN))
    if not resources and any(gpu.awaits_nvml for gpu in ours):
        message = "NVML has not described any GPU yet"
        yield Problem("NotRegistered", message, blocking=True, expected=True)


def vfio_resource(gpu: GpuSnapshot) -> str:
    """Named after the product, as NVIDIA's plugin for KubeVirt does: GH100_H100_SXM5_80GB."""
    words = re.sub(r"[^\w\s./[]", "", (gpu.card.product or "").upper(), flags=re.ASCII)
    # Some releases of the database lack the space before a bracket, which must not rename it.
    name = re.sub(r"[\s./[]+", "_", words)[:63].strip("_")
    return VENDOR_PREFIX + (name or f"{gpu.card.device_id:04x}")


def _is_for_vms(gpu: GpuSnapshot) -> bool:
    is_ours = gpu.role.is_served_by(DEVICE_PLUGIN)
    return is_ours and gpu.is_prebound and gpu.role.passthrough != "never"


def _units(gpu: GpuSnapshot, index: str, strategy: str) -> Iterator[tuple[str, Unit]]:
    assert gpu.facts
    mig = gpu.facts.mig
    if strategy == "none" or not mig.enabled:
        yield GPU_RESOURCE, Unit(gpu, gpu.facts.uuid, index)
        return
    for instance in mig.usable:
        own = f"{VENDOR_PREFIX}mig-{mig.profile(instance.placement).name.replace('+', '.')}"
        unit = Unit(gpu, str(instance.uuid), f"{index}:{instance.index}", instance)
        yield GPU_RESOURCE if strategy == "single" else own, unit
