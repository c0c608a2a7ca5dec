import pytest

from plugin.model.errors import PluginError
from plugin.model.opaque import (
    GpuConfig,
    Iommu,
    MigDeviceConfig,
    Mps,
    Sharing,
    TimeSlicing,
    VfioDeviceConfig,
    decode_config,
)


def config(kind="GpuConfig", **fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields}


def mps(**fields):
    return config(sharing={"strategy": "MPS", "mpsConfig": fields})


def sliced(interval, kind="GpuConfig", strategy="TimeSlicing"):
    return config(kind, sharing={"strategy": strategy, "timeSlicingConfig": {"interval": interval}})


def vfio(**iommu):
    return config("VfioDeviceConfig", iommu=iommu)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (config(), GpuConfig()),
        (config("MigDeviceConfig", sharing=None), MigDeviceConfig()),
        (sliced("Long"), GpuConfig(Sharing("TimeSlicing", TimeSlicing("Long")))),
        (sliced(None), GpuConfig(Sharing("TimeSlicing", TimeSlicing("Default")))),
        (
            mps(defaultActiveThreadPercentage=50, defaultPinnedDeviceMemoryLimit="1Mi"),
            GpuConfig(Sharing("MPS", mps_config=Mps(50, "1Mi"))),
        ),
        (config("VfioDeviceConfig"), VfioDeviceConfig(Iommu("LegacyOnly", False))),
        (
            vfio(backendPolicy="PreferIommuFD", enableAPIDevice=True),
            VfioDeviceConfig(Iommu("PreferIommuFD", True)),
        ),
    ],
)
def test_valid_parameters_are_decoded_with_their_defaults(parameters, expected):
    assert decode_config(parameters, "entry 3") == expected


def test_an_empty_backend_policy_is_the_default_as_for_the_go_driver():
    assert decode_config(vfio(backendPolicy=""), "entry 3") == VfioDeviceConfig()


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        (None, "must be an object"),
        ([config()], "must be an object"),
        ({"kind": "GpuConfig"}, "set it to resource.nvidia.com/v1beta1"),
        (config(apiVersion="v1"), "apiVersion is 'v1'"),
        (config("ComputeDomainChannelConfig"), "ComputeDomainChannelConfig"),
        (config(["GpuConfig"]), "use one of GpuConfig"),
        (config(shareing={}), "shareing"),
        (config(iommu={}), "iommu"),
        (config(sharing={}), "strategy"),
        (config(sharing={"strategy": "mps"}), "'mps'"),
        (config(sharing={"strategy": "TimeSlicing", "mpsConfig": {}}), "mpsConfig"),
        (sliced("Forever"), "Forever"),
        (sliced("Long", strategy="MPS"), "timeSlicingConfig"),
        (sliced("Long", kind="MigDeviceConfig"), "timeSlicingConfig"),
        (mps(defaultActiveThreadPercentage=101), "defaultActiveThreadPercentage"),
        (mps(defaultPinnedDeviceMemoryLimit="1GB"), "1GB"),
        (mps(defaultPerDevicePinnedMemoryLimit={"0": "1023Ki"}), "under 1Mi"),
        (vfio(enableApiDevice=True), "enableApiDevice"),
        (vfio(enableAPIDevice="true"), "enableAPIDevice"),
    ],
)
def test_an_error_names_the_entry_and_the_fault(parameters, named):
    with pytest.raises(PluginError, match=f"^entry 3: .*{named}"):
        decode_config(parameters, "entry 3")
