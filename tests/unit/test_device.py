"""The expected attributes are those that the Go driver publishes for the same H100."""

import pytest
from msgspec.structs import replace

from plugin.model.device import Version, encode_attributes, gpu_device, to_version, vfio_device
from plugin.model.gpu import Card, Facts

CARD = Card("0000:8a:00.0", 0x2330, "GH100 [H100 SXM5 80GB]", ("pci0000:80",), 1, "24", 256 * 2**30)
FACTS = Facts(
    uuid="GPU-01000100-0000-0000-0000-000000000004",
    minor=4,
    product="NVIDIA H100 80GB HBM3",
    brand="Nvidia",
    architecture="Hopper",
    compute_capability="9.0",
    driver_version="550.163.01",
    cuda_version="12.4",
    memory=80 * 2**30,
)
PLACE = {
    "resource.kubernetes.io/numaNode": {"int": 1},
    "resource.kubernetes.io/pciBusID": {"string": "0000:8a:00.0"},
    "resource.kubernetes.io/pcieRoot": {"string": "pci0000:80"},
}


def test_a_gpu_has_the_go_drivers_attributes():
    device = gpu_device("gpu-4", CARD, FACTS)
    assert device.capacity == {"memory": 80 * 2**30}
    assert encode_attributes(device) == PLACE | {
        "architecture": {"string": "Hopper"},
        "brand": {"string": "Nvidia"},
        "cudaComputeCapability": {"version": "9.0.0"},
        "cudaDriverVersion": {"version": "12.4.0"},
        "driverVersion": {"version": "550.163.1"},
        "productName": {"string": "NVIDIA H100 80GB HBM3"},
        "type": {"string": "gpu"},
        "uuid": {"string": "GPU-01000100-0000-0000-0000-000000000004"},
    }


def test_a_vfio_device_has_the_go_drivers_attributes():
    device = vfio_device("gpu-vfio-4", CARD, iommufd=False)
    assert device.capacity == {"addressableMemory": 256 * 2**30}
    assert encode_attributes(device) == PLACE | {
        "deviceID": {"string": "0x2330"},
        "iommuFDEnabled": {"bool": False},
        "productName": {"string": "GH100 [H100 SXM5 80GB]"},
        "type": {"string": "vfio"},
        "uuid": {"string": "7319e31c-8885-5f50-ace1-1486db6053e0"},
        "vendorID": {"string": "0x10de"},
    }


@pytest.mark.parametrize(("raw", "text"), [("550.127.08", "550.127.8"), ("580.142", "580.142.0")])
def test_case_21_driver_versions_become_semantic_versions(raw, text):
    assert to_version(raw) == Version(text)


@pytest.mark.parametrize("raw", ["535.104.05.1", "", None, "570.", "r570", "570.1-beta"])
def test_case_21_a_version_that_cannot_be_converted_costs_only_its_attribute(raw):
    expected = gpu_device("gpu-4", CARD, FACTS).attributes
    del expected["driverVersion"]
    assert gpu_device("gpu-4", CARD, replace(FACTS, driver_version=raw)).attributes == expected


@pytest.mark.parametrize("memory", [None, 0])
def test_case_22_unknown_memory_is_left_out_and_never_zero(memory):
    assert gpu_device("gpu-4", CARD, replace(FACTS, memory=memory)).capacity == {}


def test_unknown_facts_are_left_out_but_numa_node_zero_is_not():
    device = gpu_device("gpu-0", replace(CARD, pci_path=(), numa_node=0), Facts("GPU-1", 0))
    assert device.attributes == {
        "type": "gpu",
        "uuid": "GPU-1",
        "resource.kubernetes.io/numaNode": 0,
        "resource.kubernetes.io/pciBusID": "0000:8a:00.0",
    }


def test_a_long_string_is_cut_to_64_bytes_between_characters():
    device = gpu_device("gpu-4", CARD, replace(FACTS, product="x" + "é" * 40))
    assert device.attributes["productName"] == "x" + "é" * 31


def test_a_card_missing_from_the_pci_database_is_named_by_its_id():
    device = vfio_device("gpu-vfio-4", replace(CARD, product=None), iommufd=True)
    assert device.attributes["productName"] == "NVIDIA device 2330"
