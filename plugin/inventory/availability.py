"""Decides each GPU's availability. The rules are pure, and the first that applies wins."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cdi.nvidia import CAPABILITY_NODE
from plugin.config.settings import DevicePluginSettings
from plugin.inventory.device_files import UVM
from plugin.inventory.snapshot import GpuSnapshot, MissingFile, NvmlState, Snapshot
from plugin.model.availability import Availability, Reason, State
from plugin.model.gpu import NVIDIA_DRIVER, is_vfio_driver
from plugin.model.roles import DEVICE_PLUGIN, DRA

_NO_ANSWER = "NVML has not answered yet"
_NO_INSTANCES = "it is in MIG mode and has no instances; create some, or turn the mode off"

_Cause = tuple[Reason, str] | None


class Circumstances(Struct, frozen=True):
    """What a GPU's availability depends on, besides the GPUs."""

    device_plugin: DevicePluginSettings | None
    """None while its configuration file has never been good."""
    with_dra: bool = True
    server_keeps_counters: bool = True
    holders: Mapping[str, Sequence[str]] = {}
    """The pods by the id of each device that they have from a device plugin."""


def decide_availability(gpus: Sequence[GpuSnapshot], node: Circumstances) -> list[GpuSnapshot]:
    return [replace(gpu, availability=_decide(gpu, gpus, node)) for gpu in gpus]


def while_stalled(snapshot: Snapshot) -> Snapshot:
    """The last snapshot, with every GPU withheld that it had on offer."""
    message = "the scan of the node has stalled; the node's status says where"
    stalled = Availability(State.WITHHELD, Reason.SCAN_STALLED, message)
    gpus = {
        address: replace(gpu, availability=stalled) if gpu.availability.is_available else gpu
        for address, gpu in snapshot.gpus.items()
    }
    return replace(snapshot, gpus=gpus)


def has_container_units(gpu: GpuSnapshot, gpus: Collection[GpuSnapshot], strategy: str) -> bool:
    """Whether the device plugin lists it for containers, as healthy or not."""
    return _is_for_containers(gpu) and _why_not_in_strategy(gpu, gpus, strategy) is None


def _is_for_containers(gpu: GpuSnapshot) -> bool:
    """A GPU with no driver stays listed, as unhealthy. One on another driver does not."""
    is_ours = gpu.role.is_served_by(DEVICE_PLUGIN)
    return is_ours and gpu.facts is not None and gpu.binding.driver in (NVIDIA_DRIVER, None)


def _decide(gpu: GpuSnapshot, gpus: Sequence[GpuSnapshot], node: Circumstances) -> Availability:
    unusable = _why_unusable(gpu)
    if gpu.fault:
        state = State.UNUSABLE if unusable else State.WITHHELD
        return Availability(state, Reason.UNHEALTHY, str(gpu.fault))
    if unusable:
        return Availability(State.UNUSABLE, *unusable)
    withheld = _failed_undo(gpu)
    if gpu.role.api == DRA:
        withheld = withheld or _why_not_in_slices(gpu, node)
    else:
        withheld = withheld or _why_not_allocatable(gpu, gpus, node)
    return Availability(State.WITHHELD, *withheld) if withheld else Availability()


def _why_unusable(gpu: GpuSnapshot) -> _Cause:
    if gpu.role.exclude and gpu.facts and gpu.facts.is_display_adapter:
        return Reason.EXCLUDED, "it is the display adapter of a DGX Station"
    if gpu.role.exclude:
        return Reason.EXCLUDED, "the node configuration excludes it"
    if gpu.nvml in (NvmlState.FAILED, NvmlState.UNLISTED):
        return Reason.NVML_FAILED, gpu.nvml_error
    if gpu.nvml == NvmlState.NO_LIBRARY:
        return Reason.DRIVER_MISSING, "the driver's files are missing"
    if gpu.is_prebound:
        return _why_no_passthrough(gpu)
    if gpu.rebind and gpu.rebind.undo_error:
        message = f"it is not yet restored after passthrough: {gpu.rebind.undo_error}"
        return Reason.UNDO_PENDING, message
    driver = gpu.binding.driver
    if not gpu.rebind and is_vfio_driver(driver):
        return Reason.WRONG_DRIVER, f"its binding to {driver} has not finished"
    if not gpu.rebind and driver != NVIDIA_DRIVER:
        message = f"it is bound to {driver or 'no driver'}; bind it to nvidia or vfio-pci"
        return Reason.WRONG_DRIVER, message
    return None if gpu.facts else (Reason.NVML_PENDING, _NO_ANSWER)


def _why_no_passthrough(gpu: GpuSnapshot) -> _Cause:
    if gpu.role.passthrough == "never":
        message = f"it is bound to {gpu.binding.driver}, and passthrough is turned off for it"
        return Reason.PASSTHROUGH_BLOCKED, message
    return (Reason.PASSTHROUGH_BLOCKED, gpu.obstacle) if gpu.obstacle else None


def _failed_undo(gpu: GpuSnapshot) -> _Cause:
    for change in gpu.changes:
        if change.undo_error:
            return Reason.UNDO_PENDING, f"cannot {change.undo_action}: {change.undo_error}"
    return None


def _why_not_in_slices(gpu: GpuSnapshot, node: Circumstances) -> _Cause:
    if not node.with_dra:
        return Reason.API_NOT_SERVED, "its role is `api: dra`, which this command does not serve"
    if gpu.pods:
        message = f"pod {gpu.pods[0]} has it from a device plugin; it returns when that pod ends"
        return Reason.HELD_BY_POD, message
    if others := [o for change in gpu.changes for o in change.owners if o.claim is None]:
        return Reason.HELD_BY_PLUGIN, f"it is set up for {others[0]}; end that, or reboot the node"
    if not gpu.devices:
        return Reason.NO_MIG_INSTANCES, _NO_INSTANCES
    if not node.server_keeps_counters and not any(device.exists for device in gpu.devices):
        message = f"the API server's gate DRAPartitionableDevices is off, and {_NO_INSTANCES}"
        return Reason.COUNTERS_DROPPED, message
    return None


def _why_not_allocatable(
    gpu: GpuSnapshot, gpus: Sequence[GpuSnapshot], node: Circumstances
) -> _Cause:
    """Withhold a GPU if Allocate would have to wait: when that fails, so does the pod, for good."""
    if (settings := node.device_plugin) is None:
        return Reason.CONFIG_UNREAD, "the device plugin's configuration file cannot be used"
    # A rebind gives a GPU a new id, which the kubelet takes for a free device.
    as_vfio = node.holders.get(gpu.address, ())
    for pod in gpu.pods:
        if (pod in as_vfio) != gpu.is_prebound:
            return Reason.HELD_BY_POD, f"pod {pod} got it before it was rebound; end that pod"
    if gpu.is_prebound:
        return None
    if misfit := _why_not_in_strategy(gpu, gpus, settings.mig_strategy):
        return misfit
    if gpu.nvml == NvmlState.FIRST_QUERY:
        return Reason.NVML_PENDING, _NO_ANSWER
    unknown = (other for other in gpus if other.nvml == NvmlState.FIRST_QUERY)
    if settings.device_id_strategy == "index" and any(o.address < gpu.address for o in unknown):
        return Reason.NVML_PENDING, "its index depends on a GPU for which NVML has not answered yet"
    for file in gpu.missing_files:
        if _is_needed(file, settings):
            return Reason.DEVICE_FILE_MISSING, str(file)
    return None


def _why_not_in_strategy(gpu: GpuSnapshot, gpus: Collection[GpuSnapshot], strategy: str) -> _Cause:
    """Under `single` all units must be alike, so GPUs that differ from most are left out."""
    if strategy == "none":
        return None
    if not _shapes(gpu):
        return Reason.NO_MIG_INSTANCES, _NO_INSTANCES
    if strategy == "single":
        layouts = (_shapes(other) for other in gpus if _is_for_containers(other))
        uniform = Counter(shapes for shapes in layouts if len(shapes) == 1)
        if _shapes(gpu) != max(uniform, key=uniform.__getitem__, default=None):
            message = "MIG strategy `single` needs every GPU divided into equal parts; use `mixed`"
            return Reason.MIG_LAYOUT_DIFFERS, message
    return None


def _shapes(gpu: GpuSnapshot) -> frozenset[str]:
    """The profiles of its MIG instances, or `whole`."""
    assert gpu.facts
    if not (mig := gpu.facts.mig).enabled:
        return frozenset({"whole"})
    return frozenset(mig.profile(instance.placement).name for instance in mig.usable)


def _is_needed(file: MissingFile, settings: DevicePluginSettings) -> bool:
    """Where NVIDIA's container runtime injects the devices, it makes these two kinds itself."""
    if file.path == UVM:
        return settings.uses_cdi or settings.passes_device_files
    if file.path.startswith(CAPABILITY_NODE):
        return settings.passes_device_files
    return True
