"""Which GPUs are offered to virtual machines, and what their launchers get."""

import json
from pathlib import Path

import pytest

from plugin.model.claim import ON_DEMAND_CLASS, POD_CLAIM_NAME
from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from plugin.sim.sandbox import opaque
from tests.support.traces import leftovers

STOCK_CLASS = opaque("VfioDeviceConfig", source="FromClass", iommu={"enableAPIDevice": True})
METADATA = "/var/run/kubernetes.io/dra-device-attributes"


def capable(sandbox):
    return {name for name, values in sandbox.devices().items() if values.get("passthroughCapable")}


def add_network_card(node, gpu):
    address = f"{gpu[:5]}f0:00.0"
    group = int(node.kernel.group_of(gpu))
    node.kernel.add_function(address, pci_class=0x020000, device_id=1, vendor=0x15B3, group=group)
    node.kernel.load_module("mlx5_core")
    node.kernel.set_override(address, "mlx5_core")
    node.kernel.bind("mlx5_core", address)
    return address


@pytest.mark.parametrize(("policy", "switchable"), [("prebound", set()), ("on-demand", {"gpu-0"})])
def test_case_2_each_gpu_is_listed_once_under_either_policy(build, policy, switchable):
    gpus = h100s(3, prebound=[1])
    gpus[2].driver = None
    _, sandbox = build(gpus)
    sandbox.start(f"--passthrough={policy}")

    sandbox.wait_for_devices("gpu-0", "gpu-vfio-1")
    assert capable(sandbox) == switchable
    assert f"{gpus[2].address} is not on offer: it is bound to no driver" in sandbox.log


def test_case_2_a_gpu_is_never_a_containers_and_a_vms_at_once(build):
    node, sandbox = build(h100s(1))
    sandbox.start("--passthrough=on-demand")
    pod = sandbox.allocate("pod", "gpu-0")
    vm = sandbox.allocate("vm", "gpu-0", device_class=ON_DEMAND_CLASS)

    for claims in [(pod, vm), (vm, pod)]:
        answers = sandbox.kubelet.prepare(*claims, timeout=9)
        [winner] = [claim for claim in claims if not answers[claim.uid].error]
        assert node.kernel.driver_of(node.addresses[0]) == {pod: "nvidia", vm: "vfio-pci"}[winner]
        sandbox.unprepare(winner)


@pytest.mark.parametrize(
    "flag", ["--passthrough=never", "--feature-gates=PassthroughSupport=false"]
)
def test_passthrough_can_be_turned_off(build, flag):
    _, sandbox = build()
    sandbox.start(flag)
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    assert "passthrough is turned off" in sandbox.log


def test_the_go_drivers_gate_means_prebound_only(build):
    _, sandbox = build()
    sandbox.start("--feature-gates=PassthroughSupport=true")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")
    assert capable(sandbox) == set()
    assert "only GPUs that are already on vfio-pci" in sandbox.log


def test_case_6_a_foreign_device_in_the_group_rules_passthrough_out(build):
    node, sandbox = build()
    first, _, prebound = node.addresses
    card = add_network_card(node, first)
    node.kernel.add_function(
        f"{prebound[:-1]}1",
        pci_class=0x040300,
        device_id=0x22BA,
        group=int(node.kernel.group_of(prebound)),
    )
    node.rebind(f"{prebound[:-1]}1", "snd_hda_intel")
    sandbox.start("--passthrough=on-demand")

    sandbox.wait_for_devices("gpu-0", "gpu-1")
    assert capable(sandbox) == {"gpu-1"}
    assert f"{card} is in its IOMMU group 20 and is in use by mlx5_core" in sandbox.log
    assert "group 22 and is in use by snd_hda_intel" in sandbox.log
    with pytest.raises(PluginError, match="mlx5_core"):
        sandbox.prepare(sandbox.allocate("vm", "gpu-0", device_class=ON_DEMAND_CLASS))
    assert node.hardware.logged("writes") == []

    node.rebind(f"{prebound[:-1]}1", "vfio-pci")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")


def test_two_gpus_in_one_group_are_not_offered_to_two_vms(build):
    node, sandbox = build(h100s(2, prebound=[1]))
    node.kernel.add_function("0000:3c:00.0", pci_class=0x030200, device_id=0x2330, group=21)
    node.rebind("0000:3c:00.0", "vfio-pci")
    sandbox.start()
    sandbox.wait_for_devices("gpu-0")

    node.rebind("0000:3c:00.0", None)
    sandbox.wait_for_devices("gpu-0", "gpu-vfio-1")


def test_case_8_a_node_with_every_gpu_on_vfio_needs_no_driver(build):
    node, sandbox = build(h100s(8, prebound=range(8)), driver_version=None)
    names = [f"gpu-vfio-{n}" for n in range(8)]
    sandbox.start()
    vms = {claim: sandbox.prepare(claim) for claim in map(sandbox.allocate, "abc", names)}
    sandbox.stop()
    sandbox.start()

    sandbox.wait_for_devices(*names)
    assert {claim: sandbox.prepare(claim) for claim in vms} == vms
    assert node.hardware.logged("writes") == []
    assert "warning" not in sandbox.log


def test_with_no_iommu_containers_are_served_and_the_log_says_why(build):
    _, sandbox = build(h100s(1), iommu=False)
    sandbox.start("--passthrough=on-demand")
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    sandbox.wait_for_devices("gpu-0")
    assert capable(sandbox) == set()
    assert "cannot be passed through: there is no IOMMU" in sandbox.log


def test_case_1_the_driver_that_a_claim_found_is_on_disk(running):
    _, sandbox = running
    sandbox.prepare(sandbox.allocate("vm", "gpu-vfio-2"))
    [path] = sandbox.data_dir.glob("claims/*/*.json")
    assert json.loads(path.read_text())["record"]["grants"][0]["found_on"] == "vfio-pci"


@pytest.mark.parametrize(
    ("annotations", "folder"),
    [({}, "resourceclaims/vm"), ({POD_CLAIM_NAME: "card"}, "resourceclaimtemplates/card")],
)
def test_case_9_a_launcher_gets_its_group_and_one_metadata_file(running, annotations, folder):
    _, sandbox = running
    claim = sandbox.allocate("vm", "gpu-vfio-2", config=[STOCK_CLASS])
    sandbox.api.objects.change(
        "resourceclaims/default", "vm", lambda c: c["metadata"].update(annotations=annotations)
    )
    launcher = sandbox.prepare(claim)

    assert set(launcher.nodes) == {"/dev/vfio/22", "/dev/vfio/vfio"}
    [(path, source)] = launcher.mounts.items()
    assert path == f"{METADATA}/{folder}/gpu/gpu.nvidia.com-metadata.json"
    [request] = json.loads(Path(source).read_text())["requests"]
    [device] = request["devices"]
    assert request["name"] == "gpu"
    assert device["attributes"]["resource.kubernetes.io/pciBusID"] == {"string": "0000:4a:00.0"}
    assert Path(source).stat().st_mode & 0o777 == 0o644

    sandbox.unprepare(claim)
    assert leftovers(sandbox) == []


@pytest.mark.parametrize(
    ("iommufd", "iommu", "nodes"),
    [
        (True, {}, {"/dev/vfio/22"}),
        (False, {"backendPolicy": "PreferIommuFD"}, {"/dev/vfio/22"}),
        (True, {"backendPolicy": "PreferIommuFD"}, {"/dev/vfio/devices/vfio0"}),
        (
            True,
            {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True},
            {"/dev/vfio/devices/vfio0", "/dev/iommu"},
        ),
    ],
)
def test_the_backend_and_the_api_device_follow_the_configuration(build, iommufd, iommu, nodes):
    _, sandbox = build(iommufd=iommufd)
    sandbox.start("--feature-gates=DeviceMetadata=false")
    claim = sandbox.allocate("vm", "gpu-vfio-2", config=[opaque("VfioDeviceConfig", iommu=iommu)])
    launcher = sandbox.prepare(claim)
    assert (set(launcher.nodes), launcher.mounts) == (nodes, {})


def test_a_mixed_claim_gives_each_request_what_it_needs(running):
    _, sandbox = running
    claim = sandbox.allocate(
        "both", "gpu-0", "gpu-vfio-2", requests=["pod", "vm"], config=[STOCK_CLASS]
    )
    pod, vm = sandbox.prepare(claim, "pod"), sandbox.prepare(claim, "vm")

    assert {"/dev/nvidia0", "/dev/nvidiactl"} <= set(pod.nodes)
    assert "/usr/lib64/libcuda.so.1" in pod.mounts
    assert not any("vfio" in path for path in pod.nodes)
    assert set(vm.nodes) == {"/dev/vfio/22", "/dev/vfio/vfio"}
    assert len(vm.mounts) == 1


def test_a_cards_function_in_another_group_is_no_obstacle(build):
    node, sandbox = build()
    node.kernel.add_function("0000:4a:00.1", pci_class=0x040300, device_id=0x22BA, group=77)
    node.rebind("0000:4a:00.1", "snd_hda_intel")
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")
