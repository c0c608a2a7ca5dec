"""After a boot, a device file exists only once a program has made it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, launch, uuids, wait_for_offer, wait_for_readyz
from tests.support.dividing import refusal, wait_for_event
from tests.support.health import remove_device_file
from tests.support.traces import leftovers

NAMES = ("nvidia-uvm", "nvidiactl", "nvidia0")


def test_those_that_a_container_needs_are_made(build):
    node, sandbox = build(h100s(1))
    for name in NAMES:
        (node.kernel.dev / name).unlink()
    sandbox.start()
    container = sandbox.prepare(sandbox.allocate("job", "gpu-0"))
    assert {f"/dev/{name}" for name in NAMES} <= container.nodes.keys()


@pytest.mark.parametrize("admin", [False, True])
def test_with_no_nvidia_modprobe_a_prepare_waits_for_them(build, admin):
    node, sandbox = build(h100s(1))
    remove_device_file(node, "nvidia-uvm")
    sandbox.start()
    assert "nvidia-modprobe -u -c=0" in wait_for_event(sandbox, "DeviceFileMissing")
    claim = sandbox.allocate("job", "gpu-0", admin=admin)
    assert "/dev/nvidia-uvm does not exist" in refusal(sandbox, claim, timeout=2)
    assert leftovers(sandbox) == []

    fetches = len(sandbox.api.requests)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(sandbox.prepare, claim)
        sandbox.wait_for(lambda: len(sandbox.api.requests) > fetches, "the call to begin")
        node.put("/dev/nvidia-uvm", "")
        assert "/dev/nvidia-uvm" in answer.result().nodes
    sandbox.wait_for(lambda: "DeviceFileMissing" not in sandbox.condition()["message"], "all well")


@pytest.mark.parametrize(
    ("flag", "is_needed"),
    [
        ("--device-list-strategy=cdi-cri", True),
        ("--pass-device-specs", True),
        ("--device-list-strategy=envvar", False),  # NVIDIA's runtime makes it.
    ],
)
def test_the_device_plugin_says_healthy_only_if_its_answer_would_be_whole(build, flag, is_needed):
    node, sandbox = build(h100s(1))
    remove_device_file(node, "nvidia-uvm")
    wait_for_readyz(sandbox, launch(sandbox, flag), 200, "DeviceFileMissing")
    wait_for_offer(sandbox, {GPU: [] if is_needed else uuids(node)})
    node.put("/dev/nvidia-uvm", "")
    wait_for_offer(sandbox, {GPU: uuids(node)})


def test_mig_capabilities_that_are_named_to_the_kubelet_exist(build):
    node, sandbox = build(h100s(1))
    (mig := node.mig(node.addresses[0])).set_mode(True)
    mig.create("3g.40gb", 4)
    launch(sandbox, "--mig-strategy=single", "--pass-device-specs")
    manager = sandbox.device_manager
    [uuid] = sandbox.wait_for(lambda: manager.healthy().get(GPU), "the instance")

    paths = [device.host_path for device in manager.allocate("job", GPU, uuid).devices]
    assert sum("nvidia-caps" in path for path in paths) == 2
    assert all(map(os.path.exists, paths))
