"""What `nvidia-device-plugin` offers and grants, as the hardware and its file change."""

import signal

import pytest

from plugin.model.errors import PluginError
from plugin.sim.driver import install_files
from plugin.sim.node import DRIVER_VERSION, h100s
from tests.support.device_plugin import (
    GPU,
    VFIO,
    container,
    gpu_nodes,
    launch,
    uuids,
    wait_for_offer,
    wait_for_readyz,
)
from tests.support.health import alter

CDI = "--device-list-strategy=cdi-cri"
SLICED = """\
version: v1
flags: {plugin: {deviceIDStrategy: index, deviceListStrategy: volume-mounts}}
sharing:
  timeSlicing:
    renameByDefault: %s
    failRequestsGreaterThanOne: %s
    resources: [{name: nvidia.com/gpu, replicas: 2}]
"""


def test_case_31_a_pod_gets_the_linked_pair_and_no_other_gpu(build):
    gpus = h100s(4)
    for one, other in ((0, 1), (1, 0), (2, 3), (3, 2)):
        gpus[one].nvlinks = {gpus[other].address: 4}
    gpus[3].numa_node = 1  # By PCIe alone, 1 and 2 would be the closer pair.
    node, sandbox = build(gpus)
    manager, ids = sandbox.device_manager, uuids(node)
    operators = {"DEVICE_LIST_STRATEGY": "cdi-annotations,cdi-cri", "MIG_STRATEGY": "single"}
    launch(sandbox, PASS_DEVICE_SPECS="true", MPS_ROOT="/run/nvidia/mps", **operators)
    wait_for_offer(sandbox, {GPU: ids})
    numa = [[n.id for n in device.topology.nodes] for device in manager.devices[GPU].values()]
    assert numa == [[0], [0], [0], [1]]

    manager.allocate("first", GPU, ids[0])
    assert manager.prefer(GPU, 1) == [ids[1]]
    pair = manager.prefer(GPU, 2)
    assert set(pair) == set(ids[2:])
    edits = manager.allocate("second", GPU, *pair)
    assert gpu_nodes(container(sandbox, edits).nodes) == {"/dev/nvidia2", "/dev/nvidia3"}
    assert list(edits.annotations.values()) == [",".join(d.name for d in edits.cdi_devices)]
    with pytest.raises(PluginError, match="no device 'GPU-unknown'"):
        manager.allocate("third", GPU, "GPU-unknown")

    # A container that restarts is not allocated again, so its ids must follow the driver.
    node.remove_driver()
    wait_for_offer(sandbox, {GPU: []})
    install_files(node.driver_root, "580.105.08")
    node.load_driver("580.105.08")
    wait_for_offer(sandbox, {GPU: ids})
    sandbox.wait_for(lambda: any(sandbox.cdi_dir.glob("*.json")), "the spec")
    mounts = "".join(container(sandbox, edits).mounts)
    assert "libcuda.so.580.105.08" in mounts
    assert DRIVER_VERSION not in mounts


def test_case_24_a_lost_gpu_costs_only_itself(build):
    node, sandbox = build(h100s(4))
    manager, ids = sandbox.device_manager, uuids(node)
    launch(sandbox, CDI)
    wait_for_offer(sandbox, {GPU: ids})
    sandbox.stop()
    wait_for_offer(sandbox, {})

    with node.hardware.edit() as state:
        state.gpus[node.addresses[1]].faults = {"*": "GPU_IS_LOST"}
    probes = launch(sandbox, CDI)
    wait_for_offer(sandbox, {GPU: [ids[0], *ids[2:]]})
    assert manager.devices[GPU][ids[1]].health == "Unhealthy"
    wait_for_readyz(sandbox, probes, 200, node.addresses[1])
    edits = manager.allocate("job", GPU, *manager.prefer(GPU, 2))
    assert len(gpu_nodes(container(sandbox, edits).nodes) - {"/dev/nvidia1"}) == 2
    with pytest.raises(PluginError, match=f"{node.addresses[1]}.* is not available"):
        manager.allocate("unlucky", GPU, ids[1])


def test_mig_instances_and_rebinds_are_followed(build):
    gpus = h100s(3, prebound=[2])
    gpus[1].mig_enabled = True
    node, sandbox = build(gpus)
    manager, ids, mig = sandbox.device_manager, uuids(node), node.mig(gpus[1].address)
    half, small = "nvidia.com/mig-3g.40gb", "nvidia.com/mig-1g.10gb.me"
    first = mig.create("3g.40gb", 4)
    probes = launch(sandbox, CDI, "--mig-strategy=mixed")
    sandbox.wait_for(lambda: manager.healthy().keys() == {GPU, VFIO, half}, "three resources")
    assert manager.healthy()[GPU] == [ids[0]]

    nodes = container(sandbox, manager.allocate("part", half, *manager.prefer(half, 1))).nodes
    assert gpu_nodes(nodes) == {"/dev/nvidia1"}
    assert sum(path.startswith("/dev/nvidia-caps/") for path in nodes) == 2
    vm = manager.allocate("vm", VFIO, *manager.prefer(VFIO, 1))
    assert vm.envs["PCI_RESOURCE_NVIDIA_COM_GH100_H100_SXM5_80GB"] == gpus[2].address
    assert {device.container_path for device in vm.devices} == {"/dev/vfio/22", "/dev/vfio/vfio"}

    del manager.pods["part"]
    mig.destroy(first)
    mig.create("1g.10gb+me", 0)
    sandbox.wait_for(lambda: manager.healthy().keys() == {GPU, VFIO, small}, "the new instance")

    manager.allocate("job", GPU, ids[0])
    node.rebind(gpus[0].address, "vfio-pci")
    wait_for_readyz(sandbox, probes, 200, "pod default/job got it before it was rebound")
    rest = {small: manager.healthy()[small]}
    wait_for_offer(sandbox, {VFIO: [gpus[2].address], **rest})
    del manager.pods["job"]
    wait_for_offer(sandbox, {VFIO: [gpus[0].address, gpus[2].address], **rest})


def test_the_file_is_followed_and_a_bad_one_changes_nothing(build):
    node, sandbox = build(h100s(2))
    manager, ids = sandbox.device_manager, uuids(node)
    replicas = [f"{uuid}::{n}" for uuid in ids for n in range(2)]
    file = node.put("/etc/plugin.yaml", "version: v1\nsharng: {}")
    probes = launch(sandbox, "--rescan-interval=3600", CONFIG_FILE=str(file))
    wait_for_offer(sandbox, {GPU: ids})
    wait_for_readyz(sandbox, probes, 200, "'sharng' has no effect")

    node.put("/etc/plugin.yaml", SLICED % ("false", "false"))
    sandbox.process.send_signal(signal.SIGHUP)  # As NVIDIA's config-manager does.
    wait_for_offer(sandbox, {GPU: replicas})
    edits = manager.allocate("both", GPU, *replicas[2:])
    assert [m.container_path for m in edits.mounts] == ["/var/run/nvidia-container-devices/1"]
    del manager.pods["both"]

    shared = f"{GPU}.shared"
    node.put("/etc/plugin.yaml", SLICED % ("true", "true"))
    wait_for_offer(sandbox, {shared: replicas})
    assert not (manager.folder / "nvidia-gpu.sock").exists()
    with pytest.raises(PluginError, match="ask for 1"):
        manager.allocate("greedy", shared, *replicas[:2])

    node.put("/etc/plugin.yaml", "version: v1\nflags: {migStrategy: both}")
    wait_for_readyz(sandbox, probes, 503, f"ConfigInvalid: {file}:2:22")
    file.unlink()
    wait_for_readyz(sandbox, probes, 503, "ConfigMissing")
    manager.allocate("one", shared, replicas[0])
    assert manager.prefer(shared, 1)[0].startswith(ids[1])

    node.put("/etc/plugin.yaml", "version: v1")
    wait_for_offer(sandbox, {GPU: ids})
    wait_for_readyz(sandbox, probes, 200)


def test_with_no_driver_it_exits_or_waits_as_told(build):
    node, sandbox = build(h100s(2), driver_version=None)
    launch(sandbox)
    assert sandbox.process.wait(60) == 1
    last_words = sandbox.log.splitlines()[-1]
    assert "NVIDIA driver" in last_words
    assert "FAIL_ON_INIT_ERROR=false" in last_words

    probes = launch(sandbox, FAIL_ON_INIT_ERROR="false")
    wait_for_readyz(sandbox, probes, 503, "DriverMissing")
    assert sandbox.device_manager.healthy() == {}
    install_files(node.driver_root, DRIVER_VERSION)
    node.load_driver(DRIVER_VERSION)
    wait_for_offer(sandbox, {GPU: uuids(node)})
    wait_for_readyz(sandbox, probes, 200)


def test_after_a_reboot_a_gpu_is_healthy_only_once_nvml_has_answered(build):
    node, sandbox = build(h100s(2))
    manager, (quick, slow) = sandbox.device_manager, uuids(node)
    launch(sandbox)
    wait_for_offer(sandbox, {GPU: [quick, slow]})
    sandbox.stop()
    node.reboot()
    alter(node, node.addresses[1], faults={"*": "hang"})

    launch(sandbox, "--nvml-timeout=600")
    wait_for_offer(sandbox, {GPU: [quick]})
    assert manager.devices[GPU][slow].health == "Unhealthy"
    manager.allocate("early", GPU, quick)
    alter(node, node.addresses[1], faults={})
    wait_for_offer(sandbox, {GPU: [quick, slow]})
    manager.allocate("late", GPU, slow)
