"""Which DRA devices a GPU has, by its driver, its role and its MIG layout. The rules are pure."""

from msgspec.structs import replace

from plugin.inventory.snapshot import GpuSnapshot
from plugin.model import DRIVER_NAME
from plugin.model.device import Device, DeviceType, gpu_device, shared, vfio_device
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.partitions import can_divide, dynamic_devices, static_devices
from plugin.model.slice_device import Taint


def list_devices(
    gpu: GpuSnapshot, before: GpuSnapshot | None, *, iommufd: bool, nvlink: str | None
) -> tuple[Device, ...]:
    """`before` is the GPU at the last scan, and `nvlink` is the name of its NVLink domain."""
    is_same = before is not None and (before.role, before.binding) == (gpu.role, gpu.binding)
    if gpu.awaits_nvml and is_same and before and before.facts:
        # The last facts may be from before a change that we have made.
        devices = [_in_domain(device, nvlink) for device in before.devices]
    else:
        devices = _devices(gpu, iommufd, nvlink)
    taint = _taint(gpu)
    return tuple(d if d.taint == taint else replace(d, taint=taint) for d in devices)


def _in_domain(device: Device, nvlink: str | None) -> Device:
    """Other GPUs' answers can rename the domain, and all of its GPUs must follow at once."""
    if nvlink and device.attributes.get("nvlinkDomain", nvlink) != nvlink:
        return replace(device, attributes=device.attributes | {"nvlinkDomain": nvlink})
    return device


def _taint(gpu: GpuSnapshot) -> Taint | None:
    if gpu.fault is None or gpu.binding.driver != NVIDIA_DRIVER:
        return None
    key = "gpu-lost" if gpu.fault.xid is None else "xid"
    return Taint(f"{DRIVER_NAME}/{key}", str(gpu.fault.xid or ""), gpu.fault.time)


def _devices(gpu: GpuSnapshot, iommufd: bool, nvlink: str | None) -> list[Device]:
    """While we have it rebound, whichever driver has it just then, it is listed as before."""
    if gpu.is_prebound:
        return [vfio_device(gpu.names[DeviceType.VFIO], gpu.card, iommufd=iommufd)]
    if (facts := gpu.facts) is None:
        return []
    name = gpu.names[DeviceType.GPU]
    on_demand = gpu.role.passthrough == "on-demand" and not gpu.obstacle
    whole = gpu_device(name, gpu.card, facts, switchable=on_demand, nvlink=nvlink)
    if gpu.role.mig == "dynamic" and can_divide(facts):
        in_force = [change for change in gpu.changes if change.serial == gpu.binding.serial]
        ours = [change.mig_placement for change in in_force if change.mig_placement]
        mode_is_ours = any(change.enables_mig for change in in_force)
        devices = list(dynamic_devices(whole, gpu.card, facts, ours, mode_is_ours=mode_is_ours))
    elif facts.mig.enabled:
        devices = list(static_devices(name, gpu.card, facts))
    else:
        devices = [whole]
    if gpu.role.is_shared:
        return [shared(device, gpu.role.shares) for device in devices]
    return devices
