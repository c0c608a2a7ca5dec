"""What is published for the hardware that is there."""

import pytest
from msgspec.structs import replace

from plugin.model.errors import PluginError
from plugin.model.gpu import NVSWITCH
from plugin.sim.boards import H100, P4
from plugin.sim.hardware import SimGpu
from plugin.sim.node import h100s
from plugin.sim.sandbox import Sandbox
from tests.support import device_plugin
from tests.support.health import alter

ADDRESS = "resource.kubernetes.io/pciBusID"


@pytest.fixture
def default_sandbox():
    return Sandbox


def set_faults(node, position, **faults):
    with node.hardware.edit() as state:
        state.gpus[node.addresses[position]].faults = faults


def test_a_gpu_is_listed_once_by_the_driver_that_has_it(build):
    gpus = h100s(5, prebound=[1])
    gpus[2].driver, gpus[3].driver = None, "nvgrace_gpu_vfio_pci"
    node, sandbox = build(gpus)
    node.rebind(gpus[4].address, None)
    node.kernel.load_module("nouveau")
    node.kernel.set_override(gpus[4].address, "nouveau")
    node.kernel.bind("nouveau", gpus[4].address)
    sandbox.start()

    sandbox.wait_for_devices("gpu-0", "gpu-vfio-1", "gpu-vfio-3")
    assert [device["type"] for device in sandbox.devices().values()] == ["gpu", "vfio", "vfio"]
    assert f"{gpus[2].address} is not on offer: it is bound to no driver" in sandbox.log
    assert f"{gpus[4].address} is not on offer: it is bound to nouveau" in sandbox.log


def test_devices_have_the_go_drivers_attributes_and_capacities(running):
    node, sandbox = running
    topology = {
        "resource.kubernetes.io/numaNode": 0,
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
    }
    assert sandbox.devices()["gpu-1"] == topology | {
        ADDRESS: "0000:3b:00.0",
        "type": "gpu",
        "uuid": node.hardware.read().gpus["0000:3b:00.0"].uuid,
        "productName": "NVIDIA H100 80GB HBM3",
        "brand": "Nvidia",
        "architecture": "Hopper",
        "addressingMode": "HMM",
        "cudaComputeCapability": "9.0.0",
        "cudaDriverVersion": "12.8.0",
        "driverVersion": "570.133.20",
    }
    assert sandbox.devices()["gpu-vfio-2"] == topology | {
        ADDRESS: "0000:4a:00.0",
        "type": "vfio",
        "uuid": "0c43651f-4513-5698-985e-212b2c2543a4",
        "productName": "GH100 [H100 SXM5 80GB]",
        "vendorID": "0x10de",
        "deviceID": "0x2330",
        "iommuFDEnabled": False,
    }
    capacities = [device["capacity"] for device in sandbox.slices()[0]["spec"]["devices"]]
    assert capacities[1:] == [
        {"memory": {"value": "81559Mi"}},
        {"addressableMemory": {"value": "256Gi"}},
    ]


def test_a_failing_or_missing_query_costs_one_attribute(build):
    node, sandbox = build(h100s(2))
    set_faults(node, 0, nvmlDeviceGetBrand="UNKNOWN")
    with node.hardware.edit() as state:
        state.missing_functions = ["nvmlDeviceGetAddressingMode", "nvmlDeviceGetMigMode"]
    sandbox.start()

    sandbox.wait_for_devices("gpu-0", "gpu-1")
    first, second = sandbox.devices().values()
    assert second.keys() - first.keys() == {"brand"}
    assert "addressingMode" not in second


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("GPU_IS_LOST", "GPU is lost"), ("crash", "without an answer"), ("hang", "did not answer")],
)
def test_a_bad_gpu_costs_only_itself_and_returns_once_it_answers(build, fault, reason):
    node, sandbox = build(h100s(3))
    set_faults(node, 1, **{"*": fault})
    sandbox.start("--nvml-timeout=3")

    sandbox.wait_for_devices("gpu-0", "gpu-2")
    assert "/dev/nvidia2" in sandbox.prepare(sandbox.allocate("fine", "gpu-2")).nodes
    sandbox.wait_for(lambda: reason in sandbox.log, "the reason")

    set_faults(node, 1)
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2")


@pytest.mark.parametrize(
    ("marker", "platform"), [("/dev/dxg", "WSL2"), ("/etc/nv_tegra_release", "Jetson (Tegra)")]
)
def test_case_20_an_unsupported_platform_is_named_once(build, marker, platform):
    node, sandbox = build([], driver_version=None)
    node.put(marker, "")
    sandbox.start()
    sandbox.wait_for(lambda: f"{platform} is not supported" in sandbox.log, "the message")

    with pytest.raises(PluginError, match="no device 'gpu-0'"):
        sandbox.prepare(sandbox.allocate("any", "gpu-0"))
    assert sandbox.log.count("is not supported") == 1
    assert sandbox.stop() == 0


@pytest.mark.parametrize(
    ("raw", "published"),
    [("550.127.08", "550.127.8"), ("580.142", "580.142.0"), ("550.54.15.1", None), ("", None)],
)
def test_case_21_an_odd_driver_version_costs_at_most_its_attribute(build, raw, published):
    on_disk = raw or "570.86.10"
    node, sandbox = build(h100s(1), driver_version=on_disk)
    node.load_driver(raw)
    sandbox.start()

    sandbox.wait_for_devices("gpu-0")
    assert sandbox.devices()["gpu-0"].get("driverVersion") == published
    mounts = sandbox.prepare(sandbox.allocate("job", "gpu-0")).mounts
    assert mounts["/usr/lib64/libcuda.so.1"].endswith(f"/libcuda.so.{on_disk}")


def test_case_22_a_gpu_with_no_memory_of_its_own_is_usable(build):
    gb10 = SimGpu(
        address="000f:01:00.0",
        board=replace(H100, product="NVIDIA GB10"),
        faults={"nvmlDeviceGetMemoryInfo": "NOT_SUPPORTED"},
    )
    _, sandbox = build([gb10])
    sandbox.start()

    sandbox.wait_for_devices("gpu-0")
    assert sandbox.devices()["gpu-0"][ADDRESS] == "000f:01:00.0"
    assert "capacity" not in sandbox.slices()[0]["spec"]["devices"][0]
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes


@pytest.mark.parametrize("reboot", [False, True])
def test_case_26_names_stay_with_their_slots_when_minors_swap(running, reboot):
    node, sandbox = running
    first, second, _ = node.addresses
    claim = sandbox.allocate("job", "gpu-0")
    assert "/dev/nvidia0" in sandbox.prepare(claim).nodes

    if reboot:
        sandbox.stop()
        node.new_boot_id()
    with node.hardware.edit() as state:
        state.gpus[first].uuid = "GPU-replaced"
    for address, driver in [(first, None), (second, None), (second, "nvidia"), (first, "nvidia")]:
        node.rebind(address, driver)
    if reboot:
        sandbox.start()

    nodes = sandbox.prepare(claim).nodes
    assert "/dev/nvidia1" in nodes and "/dev/nvidia0" not in nodes
    sandbox.wait_for(lambda: sandbox.devices().get("gpu-0", {}).get("uuid") == "GPU-replaced", "it")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")
    assert [sandbox.devices()[name][ADDRESS] for name in ("gpu-0", "gpu-1")] == [first, second]


def test_a_newcomer_whose_number_is_taken_gets_the_lowest_free_one(running):
    node, sandbox = running
    node.rebind(node.addresses[0], None)
    node.rebind(node.addresses[2], "nvidia")
    assert node.minor_of(node.addresses[2]) == 0

    sandbox.wait_for_devices("gpu-1", "gpu-2")
    assert sandbox.devices()["gpu-2"][ADDRESS] == node.addresses[2]


def test_nvml_is_asked_only_when_something_changed(running):
    node, sandbox = running
    for number in range(3):
        claim = sandbox.allocate(f"job-{number}", "gpu-0")
        sandbox.prepare(claim)
        sandbox.unprepare(claim)
    assert node.hardware.logged("nvml").count(f"open {node.addresses[1]}") == 1


@pytest.mark.parametrize("product", ["NVIDIA DGX Display", "DGX Display"])
def test_the_display_adapter_of_a_dgx_station_is_served_through_neither_api(build, product):
    gpus = h100s(3)
    gpus[1].board = replace(P4, product=product)
    _, sandbox = build(gpus)
    sandbox.start()
    sandbox.wait_for(lambda: "display adapter" in sandbox.run("devices").stdout, "the reason")
    sandbox.wait_for_devices("gpu-0", "gpu-2")
    sandbox.stop()

    device_plugin.launch(sandbox)
    device_plugin.wait_for_offer(sandbox, {device_plugin.GPU: [gpus[0].uuid, gpus[2].uuid]})
    assert len(sandbox.device_manager.devices[device_plugin.GPU]) == 2


def test_one_fabric_has_one_name_from_the_first_slice_on(build):
    gpus = h100s(4)
    for gpu in gpus:
        gpu.nvlinks = {NVSWITCH: 18}
    gpus[0].faults = {"*": "hang"}
    node, sandbox = build(gpus)

    def domains():
        return {device["nvlinkDomain"] for device in sandbox.devices().values()}

    sandbox.start()
    sandbox.wait_for_devices("gpu-1", "gpu-2", "gpu-3")
    assert domains() == {gpus[0].address}
    alter(node, gpus[0].address, faults={})
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")
    assert domains() == {gpus[0].address}
