"""Devices as a cluster sees them. Names, attributes and capacities match NVIDIA's Go driver."""

import re
import uuid
from enum import StrEnum
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from plugin.model.gpu import NVIDIA_VENDOR, Card, Facts
from plugin.model.mig import Placement
from plugin.model.quantity import MIB
from plugin.model.slice_device import (
    Attribute,
    CounterSet,
    Range,
    SliceDevice,
    Taint,
    Version,
    encode_attribute_values,
)

MAX_ATTRIBUTE_BYTES = 64


class DeviceType(StrEnum):
    """The values of the attribute `type`."""

    GPU = "gpu"
    MIG = "mig"
    VFIO = "vfio"


class Device(Struct, frozen=True):
    """A GPU, a MIG instance or a VFIO device: what is published, and where it is on the node."""

    name: str
    type: DeviceType
    address: str
    attributes: dict[str, Attribute]
    capacity: dict[str, int]
    placement: Placement | None = None
    exists: bool = True
    counter_set: CounterSet | None = None
    consumes: dict[str, int] = {}
    shares: dict[str, Range] | None = None
    taint: Taint | None = None

    def for_slice(self) -> SliceDevice:
        return SliceDevice(
            self.name,
            self.attributes,
            self.capacity,
            self.exists,
            self.counter_set,
            self.consumes,
            self.shares,
            self.taint,
        )


def to_version(raw: str | None) -> Version | None:
    """`550.127.08` as 550.127.8 and `580.142` as 580.142.0; None if semver cannot say it."""
    if raw is None or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,2}", raw):
        return None
    parts = [*map(int, raw.split(".")), 0, 0]
    return Version(".".join(map(str, parts[:3])))


@cache
def vfio_uuid(address: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, address))


def gpu_device(
    name: str, card: Card, facts: Facts, *, switchable: bool = False, nvlink: str | None = None
) -> Device:
    attributes = _nvml_attributes(facts) | {"uuid": facts.uuid, "nvlinkDomain": nvlink}
    attributes["passthroughCapable"] = switchable or None
    return _device(name, DeviceType.GPU, card, attributes, {"memory": facts.memory or None})


def mig_device(
    parent: str, card: Card, facts: Facts, placement: Placement, uuid: str | None
) -> Device:
    profile = facts.mig.profile(placement)
    label = re.sub("[^a-z0-9-]", "", profile.name.lower().replace("+", "-"))
    name = f"{parent}-mig-{label}-{profile.id}-{placement.start}"
    attributes = _nvml_attributes(facts)
    attributes |= {"uuid": uuid, "parentUUID": facts.uuid, "profile": profile.name}
    device = _device(name, DeviceType.MIG, card, attributes, dict(profile.capacity))
    return replace(device, placement=placement)


def shared(device: Device, mode: str) -> Device:
    """`mode` is `memory`, `unlimited` or a number of shares. Nothing enforces them on the GPU."""
    capacity, ranges = dict(device.capacity), {}
    if memory := capacity.pop("memory", 0) // MIB * MIB:
        capacity["memory"] = memory
        ranges["memory"] = Range(memory, MIB, MIB) if mode == "memory" else Range(0, 0, MIB)
    elif mode == "memory":
        return device
    # A capacity with no policy goes whole to the first claim, which would leave none to share.
    ranges |= {name: Range(0, 0, 0) for name in capacity if name != "memory"}
    if mode.isdecimal():
        capacity["shares"], ranges["shares"] = int(mode), Range(1, 1, 1)
    return replace(device, capacity=capacity, shares=ranges)


def vfio_device(name: str, card: Card, *, iommufd: bool) -> Device:
    attributes: dict[str, Attribute | None] = {
        "uuid": vfio_uuid(card.address),
        "productName": card.product or f"NVIDIA device {card.device_id:04x}",
        "vendorID": f"{NVIDIA_VENDOR:#06x}",
        "deviceID": f"{card.device_id:#06x}",
        "iommuFDEnabled": iommufd,
    }
    capacity = {"addressableMemory": card.addressable_memory}
    return _device(name, DeviceType.VFIO, card, attributes, capacity)


def _nvml_attributes(facts: Facts) -> dict[str, Attribute | None]:
    return {
        "productName": facts.product,
        "brand": facts.brand,
        "architecture": facts.architecture,
        "cudaComputeCapability": to_version(facts.compute_capability),
        "driverVersion": to_version(facts.driver_version),
        "cudaDriverVersion": to_version(facts.cuda_version),
        "addressingMode": facts.addressing_mode,
    }


def _device(
    name: str,
    kind: DeviceType,
    card: Card,
    attributes: dict[str, Attribute | None],
    capacity: dict[str, int | None],
) -> Device:
    attributes = attributes | {
        "type": kind.value,
        "resource.kubernetes.io/pciBusID": card.address,
        "resource.kubernetes.io/pcieRoot": card.pcie_root,
        "resource.kubernetes.io/numaNode": card.numa_node,
    }
    return Device(
        name,
        kind,
        card.address,
        {key: _fitted(value) for key, value in attributes.items() if value is not None},
        {key: value for key, value in capacity.items() if value is not None},
    )


def _fitted(value: Attribute) -> Attribute:
    """One string over the limit would have the whole slice rejected."""
    if isinstance(value, str):
        return value.encode()[:MAX_ATTRIBUTE_BYTES].decode(errors="ignore")
    return value


def encode_attributes(device: Device) -> dict[str, dict[str, bool | int | str]]:
    return encode_attribute_values(device.attributes)
