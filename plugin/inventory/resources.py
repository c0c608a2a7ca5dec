"""What the device-plugin API offers: extended resources, and the units that each is counted in."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cdi.nvidia import CAPABILITY_NODE
from plugin.inventory.device_files import UVM
from plugin.inventory.offer import NO_INSTANCES
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.mig import Instance
from plugin.model.plugin_config import VENDOR_PREFIX
from plugin.model.roles import DEVICE_PLUGIN
from plugin.model.settings import Settings
from plugin.runtime.status import Problem

GPU_RESOURCE = f"{VENDOR_PREFIX}gpu"


class Unit(Struct, frozen=True):
    """A GPU or a MIG instance. Its replicas are one unit under several ids."""

    gpu: Gpu
    uuid: str
    """For a pre-bound GPU, its PCI address."""
    index: str = ""
    instance: Instance | None = None

    @property
    def healthy(self) -> bool:
        """Whether Allocate would succeed. The kubelet fails a pod for good if it does not."""
        return not self.gpu.why_not


class Resource(Struct, frozen=True):
    units: dict[str, Unit]
    """By device id."""
    replicated: bool = False


def build_resources(
    snapshot: Snapshot, settings: Settings, holders: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Resource], list[Problem]]:
    """`holders` are the pods by device id."""
    ours = [g for g in snapshot.gpus.values() if g.role.api == DEVICE_PLUGIN and not g.role.exclude]
    rebound = {gpu.address: why for gpu in ours if (why := _held_as_the_other_kind(gpu, holders))}
    # NVML counts the GPUs that it can see, in the order of their addresses.
    listed = [
        g for g in snapshot.gpus.values() if g.binding.driver == NVIDIA_DRIVER and not g.hidden
    ]
    ours = [
        replace(g, withheld=rebound.get(g.address) or g.withheld or _unready(g, listed, settings))
        for g in ours
    ]
    named: dict[str, dict[str, Unit]] = defaultdict(dict)
    for gpu in ours:
        if gpu.is_prebound and gpu.role.passthrough != "never":
            named[vfio_resource(gpu)][gpu.address] = Unit(gpu, gpu.address)
    resources = {name: Resource(units) for name, units in named.items()}

    # A GPU that has lost its driver stays, as unhealthy. One that someone has taken goes.
    on_nvidia = [gpu for gpu in ours if gpu.facts and gpu.binding.driver in (NVIDIA_DRIVER, None)]
    served, problems = _fitting(on_nvidia, settings.mig_strategy)
    seen = [gpu.address for gpu in listed]
    named.clear()
    for gpu in served:
        index = str(seen.index(gpu.address)) if gpu.address in seen else ""
        for name, unit in _units(gpu, index, settings.mig_strategy):
            named[name][unit.uuid] = unit

    replication = settings.replication
    for name, units in named.items():
        if count := replication.replicas.get(name):
            replicas = {f"{uuid}::{n}": unit for uuid, unit in units.items() for n in range(count)}
            resources[name + ".shared" * replication.rename] = Resource(replicas, replicated=True)
        else:
            resources[name] = Resource(units)

    for gpu in (gpu for gpu in ours if gpu.address in rebound):
        problems.append(Problem("GpuUnavailable", f"{gpu} is not on offer: {gpu.withheld}"))
    if not resources and any(gpu.pending for gpu in ours):
        message = "NVML has not described any GPU yet"
        problems.append(Problem("NotRegistered", message, blocking=True, expected=True))
    return resources, problems


def vfio_resource(gpu: Gpu) -> str:
    """Named after the product, as NVIDIA's plugin for KubeVirt does: GH100_H100_SXM5_80GB."""
    words = re.sub(r"[^\w\s./[]", "", (gpu.card.product or "").upper(), flags=re.ASCII)
    # Some releases of the database lack the space before a bracket, which must not rename it.
    name = re.sub(r"[\s./[]+", "_", words)[:63].strip("_")
    return VENDOR_PREFIX + (name or f"{gpu.card.device_id:04x}")


def _unready(gpu: Gpu, listed: Sequence[Gpu], settings: Settings) -> str:
    """What a container would have to wait for."""
    if gpu.is_prebound:
        return ""
    if gpu.unconfirmed:
        return "NVML has not answered yet"
    if settings.device_id_strategy == "index" and any(
        other.unconfirmed and other.address < gpu.address for other in listed
    ):
        return "its index depends on a GPU for which NVML has not answered yet"
    for file in gpu.missing_files:
        # Otherwise NVIDIA's container runtime makes these two kinds itself.
        if file.path == UVM and not (settings.uses_cdi or settings.passes_device_files):
            continue
        if file.path.startswith(CAPABILITY_NODE) and not settings.passes_device_files:
            continue
        return str(file)
    return ""


def _held_as_the_other_kind(gpu: Gpu, holders: Mapping[str, Sequence[str]]) -> str:
    """A rebind gives a GPU a new id, which the kubelet takes for a free device."""
    as_vfio = holders.get(gpu.address, ())
    pods = [pod for pod in gpu.pods if (pod in as_vfio) != gpu.is_prebound]
    return f"pod {pods[0]} got it before it was rebound; end that pod" if pods else ""


def _fitting(gpus: list[Gpu], strategy: str) -> tuple[list[Gpu], list[Problem]]:
    """Under `single` all units must be alike, so GPUs that differ from most are left out."""
    if strategy == "none":
        return gpus, []
    shapes = {gpu.address: _shapes(gpu) for gpu in gpus}
    uniform = Counter(shape for shape in shapes.values() if len(shape) == 1)
    usual = max(uniform, key=uniform.__getitem__, default=None)
    served, problems = [], []
    for gpu in gpus:
        if not shapes[gpu.address]:
            why = NO_INSTANCES
        elif strategy == "single" and shapes[gpu.address] != usual:
            why = "MIG strategy `single` needs every GPU divided into equal parts; use `mixed`"
        else:
            served.append(gpu)
            continue
        problems.append(Problem("GpuUnavailable", f"{gpu} is not on offer: {why}"))
    return served, problems


def _shapes(gpu: Gpu) -> frozenset[str]:
    assert gpu.facts
    mig = gpu.facts.mig
    return frozenset([mig.profile(i.placement).name for i in mig.usable] if mig.enabled else [""])


def _units(gpu: Gpu, index: str, strategy: str) -> Iterator[tuple[str, Unit]]:
    assert gpu.facts
    mig = gpu.facts.mig
    if strategy == "none" or not mig.enabled:
        yield GPU_RESOURCE, Unit(gpu, gpu.facts.uuid, index)
        return
    for instance in mig.usable:
        own = f"{VENDOR_PREFIX}mig-{mig.profile(instance.placement).name.replace('+', '.')}"
        unit = Unit(gpu, str(instance.uuid), f"{index}:{instance.index}", instance)
        yield GPU_RESOURCE if strategy == "single" else own, unit
