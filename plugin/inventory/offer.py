"""The rules for what a GPU offers. They are pure: facts go in, devices and reasons come out."""

from msgspec.structs import replace

from plugin.inventory.snapshot import Gpu
from plugin.model import DRIVER_NAME
from plugin.model.changes import MigMode, Partition
from plugin.model.device import Device, DeviceType, Taint, gpu_device, shared, vfio_device
from plugin.model.gpu import NVIDIA_DRIVER, is_vfio_driver
from plugin.model.partitions import can_divide, dynamic_devices, static_devices
from plugin.model.roles import DRA
from plugin.model.xids import Verdict

NO_INSTANCES = "it is in MIG mode and has no instances; create some, or turn the mode off"


def offer(gpu: Gpu, before: Gpu | None, *, iommufd: bool, nvlink: str | None) -> Gpu:
    """Fill in the GPU's devices, and any reason against using or offering them."""
    if (
        gpu.pending
        and before
        and before.facts
        and (before.role, before.binding) == (gpu.role, gpu.binding)
    ):
        # The last facts may be from before a change that we have made.
        devices = tuple(_in_domain(device, nvlink) for device in before.devices)
    else:
        devices = _devices(gpu, iommufd, nvlink)
    taint = _taint(gpu.verdict) if gpu.verdict and gpu.binding.driver == NVIDIA_DRIVER else None
    devices = tuple(d if d.taint == taint else replace(d, taint=taint) for d in devices)
    reason = gpu.reason or _unusable(gpu)
    answered = (
        before and before.binding == gpu.binding and not (before.unconfirmed or before.reason)
    )
    return replace(
        gpu,
        devices=devices,
        reason=reason,
        withheld=_withheld(gpu, devices),
        unconfirmed=gpu.pending and not answered,
    )


def _in_domain(device: Device, nvlink: str | None) -> Device:
    """Other GPUs' answers can rename the domain, and all of its GPUs must follow at once."""
    if nvlink and device.attributes.get("nvlinkDomain", nvlink) != nvlink:
        return replace(device, attributes=device.attributes | {"nvlinkDomain": nvlink})
    return device


def _taint(verdict: Verdict) -> Taint:
    key = "gpu-lost" if verdict.xid is None else "xid"
    return Taint(f"{DRIVER_NAME}/{key}", str(verdict.xid or ""), verdict.time)


def _unusable(gpu: Gpu) -> str:
    driver = gpu.binding.driver
    if gpu.role.exclude and gpu.facts and gpu.facts.is_display_adapter:
        return "it is the display adapter of a DGX Station"
    if gpu.role.exclude:
        return "the node configuration excludes it"
    if gpu.switch and gpu.switch.failure:
        return f"it is not yet restored after passthrough: {gpu.switch.failure}"
    if gpu.is_prebound:
        off = gpu.role.passthrough == "never"
        return (
            f"it is bound to {driver}, and passthrough is turned off for it"
            if off
            else gpu.obstacle
        )
    if not gpu.switch and is_vfio_driver(driver):
        return f"its binding to {driver} has not finished"
    if not gpu.switch and driver != NVIDIA_DRIVER:
        return f"it is bound to {driver or 'no driver'}; bind it to nvidia or vfio-pci"
    return "" if gpu.facts else "NVML has not answered yet"


def _withheld(gpu: Gpu, devices: tuple[Device, ...]) -> str:
    if debt := next((change for change in gpu.changes if change.failure), None):
        return f"we have yet to {debt.undoing}: {debt.failure}"
    if gpu.role.api != DRA:
        return ""
    if gpu.pods:
        return f"pod {gpu.pods[0]} has it from a device plugin; it returns when that pod ends"
    if gpu.facts and gpu.facts.mig.enabled and not devices:
        return NO_INSTANCES
    return ""


def _devices(gpu: Gpu, iommufd: bool, nvlink: str | None) -> tuple[Device, ...]:
    """While it is switched, whichever driver has it just then, it is listed as it was before."""
    if gpu.is_prebound:
        return (vfio_device(gpu.names[DeviceType.VFIO], gpu.card, iommufd=iommufd),)
    if (facts := gpu.facts) is None:
        return ()
    name, switchable = (
        gpu.names[DeviceType.GPU],
        gpu.role.passthrough == "on-demand" and not gpu.obstacle,
    )
    devices = [whole := gpu_device(name, gpu.card, facts, switchable=switchable, nvlink=nvlink)]
    if gpu.role.mig == "dynamic" and can_divide(facts):
        current = [change for change in gpu.changes if change.serial == gpu.binding.serial]
        ours = [change.placement for change in current if isinstance(change, Partition)]
        mode_is_ours = any(isinstance(change, MigMode) for change in current)
        devices = list(dynamic_devices(whole, gpu.card, facts, ours, mode_is_ours=mode_is_ours))
    elif facts.mig.enabled:
        devices = list(static_devices(name, gpu.card, facts))
    return tuple(shared(d, gpu.role.shares) if gpu.role.is_shared else d for d in devices)
