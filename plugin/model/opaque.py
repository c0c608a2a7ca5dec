"""Decodes, strictly, the opaque configuration that claims and device classes carry."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.model.quantity import MIB, parse_quantity

API_VERSION = "resource.nvidia.com/v1beta1"


class _Part(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The base of every part of the configuration.

    It ignores unknown fields, as stored records must. `decode_config` refuses them.
    """


class TimeSlicing(_Part, frozen=True):
    """The `timeSlicingConfig` section: the length of the GPU's time slices."""

    interval: Literal["Default", "Short", "Medium", "Long"] = "Default"


class Mps(_Part, frozen=True):
    """The `mpsConfig` section: the limits that an MPS daemon puts on its clients."""

    default_active_thread_percentage: Annotated[int, Meta(ge=0, le=100)] | None = None
    default_pinned_device_memory_limit: str | int | None = None
    default_per_device_pinned_memory_limit: dict[str, str | int] | None = None
    multi_user: bool = False

    def __post_init__(self) -> None:
        per_device = self.default_per_device_pinned_memory_limit or {}
        for limit in (self.default_pinned_device_memory_limit, *per_device.values()):
            if limit is not None and parse_quantity(str(limit)) < MIB:
                raise ValueError(f"the memory limit {limit!r} is under 1Mi")


class Sharing(_Part, frozen=True):
    """The `sharing` section: how the containers of one claim share a device."""

    strategy: Literal["TimeSlicing", "MPS"]
    time_slicing_config: TimeSlicing | None = None
    mps_config: Mps | None = None

    def __post_init__(self) -> None:
        if self.strategy == "MPS" and self.time_slicing_config is not None:
            raise ValueError("timeSlicingConfig does not go with strategy MPS")
        if self.strategy == "TimeSlicing" and self.mps_config is not None:
            raise ValueError("mpsConfig does not go with strategy TimeSlicing")


class Iommu(_Part, frozen=True):
    """The `iommu` section: which VFIO device files a container gets."""

    backend_policy: Literal["LegacyOnly", "PreferIommuFD"] = "LegacyOnly"
    enable_api_device: bool = msgspec.field(default=False, name="enableAPIDevice")


class GpuConfig(_Part, frozen=True, tag="GpuConfig", tag_field="kind"):
    """The configuration of a whole GPU."""

    sharing: Sharing | None = None


class MigDeviceConfig(_Part, frozen=True, tag="MigDeviceConfig", tag_field="kind"):
    """The configuration of a MIG device."""

    sharing: Sharing | None = None

    def __post_init__(self) -> None:
        if self.sharing and self.sharing.time_slicing_config is not None:
            raise ValueError("a MIG device takes no sharing.timeSlicingConfig")


class VfioDeviceConfig(_Part, frozen=True, tag="VfioDeviceConfig", tag_field="kind"):
    """The configuration of a GPU that is passed through to a VM."""

    iommu: Iommu = Iommu()


Config = GpuConfig | MigDeviceConfig | VfioDeviceConfig

KINDS: dict[DeviceType, type[Config]] = {
    DeviceType.GPU: GpuConfig,
    DeviceType.MIG: MigDeviceConfig,
    DeviceType.VFIO: VfioDeviceConfig,
}


def decode_config(parameters: object, where: str) -> Config:
    """Decode one entry's `opaque.parameters`. `where` names the entry in an error."""
    kinds = [kind.__name__ for kind in KINDS.values()]
    if not isinstance(parameters, dict):
        raise PluginError(f"{where}: parameters must be an object with apiVersion and kind")
    # A null is an absent field, as it is everywhere in the Kubernetes API. The Go driver reads
    # an empty backendPolicy so too.
    body = _without_nulls(parameters)
    if (version := body.pop("apiVersion", None)) != API_VERSION:
        raise PluginError(f"{where}: apiVersion is {version!r}; set it to {API_VERSION}")
    if body.get("kind") not in kinds:
        raise PluginError(f"{where}: kind is {body.get('kind')!r}; use one of {', '.join(kinds)}")
    try:
        config: Config = msgspec.convert(body, Config)
    except msgspec.ValidationError as error:
        raise PluginError(f"{where}: invalid {body['kind']}: {error}; fix or remove it") from error
    del body["kind"]
    if unknown := ", ".join(_unknown_fields(body, config, "$")):
        raise PluginError(f"{where}: invalid {type(config).__name__}: {unknown}; fix or remove it")
    return config


def _unknown_fields(given: dict[str, object], decoded: Struct, path: str) -> Iterator[str]:
    names = dict(zip(decoded.__struct_encode_fields__, decoded.__struct_fields__, strict=True))
    for key, value in given.items():
        if key not in names:
            yield f"unknown field `{key}` - at `{path}`"
        elif isinstance(value, dict) and isinstance(inner := getattr(decoded, names[key]), Struct):
            yield from _unknown_fields(value, inner, f"{path}.{key}")


def _without_nulls(fields: dict[str, object], depth: int = 3) -> dict[str, object]:
    return {
        key: _without_nulls(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in fields.items()
        if value is not None and (key, value) != ("backendPolicy", "")
    }
