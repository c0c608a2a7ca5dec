"""What a virtual machine monitor does with VFIO. The numbers are those of <linux/vfio.h>."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fcntl import ioctl

_SET_IOMMU, _GROUP_GET_STATUS, _GROUP_SET_CONTAINER = 0x3B66, 0x3B67, 0x3B68
_GROUP_GET_DEVICE_FD, _DEVICE_BIND_IOMMUFD = 0x3B6A, 0x3B76
_TYPE1V2_IOMMU, _GROUP_FLAGS_VIABLE = 3, 1


@contextmanager
def opened(path: str) -> Iterator[int]:
    with open(path, "r+b", buffering=0) as file:
        yield file.fileno()


def is_viable(group_node: str) -> bool:
    with opened(group_node) as group:
        _, flags = struct.unpack("II", ioctl(group, _GROUP_GET_STATUS, struct.pack("II", 8, 0)))
    return bool(flags & _GROUP_FLAGS_VIABLE)


@contextmanager
def device_by_group(group_node: str, address: str) -> Iterator[None]:
    """Only the device's descriptor stays open. It has no path, so it is the hardest to find."""
    with opened("/dev/vfio/vfio") as container, opened(group_node) as group:
        ioctl(group, _GROUP_SET_CONTAINER, struct.pack("i", container))
        ioctl(container, _SET_IOMMU, _TYPE1V2_IOMMU)
        device = ioctl(group, _GROUP_GET_DEVICE_FD, bytearray(address.encode() + b"\0"))
    try:
        yield
    finally:
        os.close(device)


@contextmanager
def device_by_iommufd(device_node: str) -> Iterator[None]:
    with opened("/dev/iommu") as iommufd, opened(device_node) as device:
        ioctl(device, _DEVICE_BIND_IOMMUFD, struct.pack("IIiI", 16, 0, iommufd, 0))
        yield
