"""One `gpu-dra serve` with some GPUs under DRA and others under the device-plugin API."""

import os

import pytest

from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, uuids, wait_for_offer


def cast(node, *positions):
    rules = (f"{{select: '{node.addresses[n]}', api: device-plugin}}" for n in positions)
    return node.put("/etc/roles.yaml", f"gpus: [{', '.join(rules)}]")


def wait_until_pending(sandbox, name):
    def said():
        return f"RolePending: {name} " in sandbox.condition().get("message", "")

    sandbox.wait_for(said, f"{name} to wait for its new role")


def test_a_gpu_changes_sides_only_when_it_is_free(build):
    node, sandbox = build(h100s(3))
    manager, ids = sandbox.device_manager, uuids(node)
    manager.start()
    sandbox.start(f"--node-config={cast(node, 1)}")
    sandbox.wait_for_devices("gpu-0", "gpu-2")
    wait_for_offer(sandbox, {GPU: [ids[1]]})
    with pytest.raises(PluginError, match=r"device.plugin"):
        sandbox.prepare(sandbox.allocate("stale", "gpu-1"), timeout=3)
    with pytest.raises(PluginError, match="no device"):
        manager.allocate("stale", GPU, ids[0])

    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)
    manager.allocate("pod", GPU, ids[1])
    cast(node, 0, 2)
    wait_until_pending(sandbox, "gpu-0")
    wait_until_pending(sandbox, "gpu-1")
    sandbox.wait_for_devices("gpu-0")
    wait_for_offer(sandbox, {GPU: ids[1:]})

    sandbox.stop()
    sandbox.start(f"--node-config={cast(node, 0, 2)}")
    wait_for_offer(sandbox, {GPU: ids[1:]})
    sandbox.unprepare(claim)
    sandbox.wait_for_devices()
    wait_for_offer(sandbox, {GPU: ids})

    del manager.pods["pod"]
    sandbox.wait_for_devices("gpu-1")
    wait_for_offer(sandbox, {GPU: [ids[0], ids[2]]})
    assert "/dev/nvidia1" in sandbox.prepare(sandbox.allocate("next", "gpu-1")).nodes


def test_no_answer_from_the_kubelet_counts_as_in_use(build):
    node, sandbox = build(h100s(2))
    manager, ids = sandbox.device_manager, uuids(node)
    manager.start()
    manager.pod_resources.stop(0)
    sandbox.start(f"--node-config={cast(node, 0)}")
    wait_for_offer(sandbox, {GPU: [ids[0]]})
    cast(node)
    wait_until_pending(sandbox, "gpu-0")

    # A kubelet that has just started lists only some of its pods.
    manager.pods["foreign"] = GPU, [f"{ids[1]}::3"]
    manager.pod_resources.start()
    sandbox.wait_for_devices()
    assert manager.healthy() == {GPU: [ids[0]]}

    os.utime(manager.pod_resources.path, (0, 0))
    sandbox.wait_for_devices("gpu-0")
    wait_for_offer(sandbox, {})
    del manager.pods["foreign"]
    sandbox.wait_for_devices("gpu-0", "gpu-1")
