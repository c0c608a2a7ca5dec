"""Roles under a running daemon, from a file that is mounted as a ConfigMap is."""

import json
import shutil

import pytest

from plugin.model.errors import PluginError
from plugin.sim.node import h100s


class ConfigMap:
    """The kubelet writes a new folder, and then swaps the link `..data` to it."""

    def __init__(self, node, *entries):
        self._node, self._folder, self._version = node, node.root / "config", 0
        self.update(*entries)
        self.path = self._folder / "roles.yaml"
        self.path.symlink_to("..data/roles.yaml")

    def update(self, *entries, key="roles.yaml"):
        self._version += 1
        text = "gpus:\n" + "".join(f"- {json.dumps(entry)}\n" for entry in entries)
        self._node.put(f"config/..{self._version}/{key}", text)
        (link := self._folder / "..data_tmp").symlink_to(f"..{self._version}")
        link.replace(self._folder / "..data")
        shutil.rmtree(self._folder / f"..{self._version - 1}", ignore_errors=True)


def wait_for_shares(sandbox, wanted):
    def shares():
        devices = (device for item in sandbox.slices() for device in item["spec"]["devices"])
        return {d["name"]: d["capacity"].get("shares", {}).get("value") for d in devices}

    sandbox.wait_for(lambda: shares() == wanted, f"the shares {wanted}")


def test_case_30_one_gpu_is_left_out_one_whole_and_two_are_shared(build):
    node, sandbox = build(h100s(4))
    uuid = node.hardware.read().gpus[node.addresses[3]].uuid
    config = ConfigMap(
        node,
        {"select": node.addresses[0], "exclude": True},
        {"select": node.addresses[2].upper(), "shares": 2},
        {"select": [uuid.lower(), "0000:99:00.0"], "shares": 8},
    )
    sandbox.start(f"--node-config={config.path}")

    wait_for_shares(sandbox, {"gpu-1": None, "gpu-2": "2", "gpu-3": "8"})
    for name in ("a", "b"):
        assert "/dev/nvidia2" in sandbox.prepare(sandbox.allocate(name, "gpu-2", shared=True)).nodes
    [message] = sandbox.wait_for(lambda: sandbox.events("SelectorUnmatched"), "the report")
    assert message.startswith(f"{config.path}:4:") and "'0000:99:00.0' matches no GPU" in message
    sandbox.wait_for_condition("Ready")
    assert f"open {node.addresses[0]}" not in node.hardware.logged("nvml")


def test_swaps_apply_to_free_gpus_and_a_bad_one_never_widens_the_offer(build):
    node, sandbox = build(h100s(3))
    left_out = {"select": node.addresses[0], "exclude": True}
    config = ConfigMap(node, left_out)
    sandbox.start(f"--node-config={config.path}", "--rescan-interval=3600")
    sandbox.prepare(claim := sandbox.allocate("job", "gpu-1"))

    config.update(left_out, {"select": "*", "shares": 4})
    wait_for_shares(sandbox, {"gpu-1": None, "gpu-2": "4"})
    sandbox.wait_for(lambda: sandbox.events("RolePending"), "the report")
    sandbox.unprepare(claim)
    config.update(left_out, {"select": "*H100*", "shares": 4})
    wait_for_shares(sandbox, good := {"gpu-1": "4", "gpu-2": "4"})

    conflict = {"select": "*H100*", "shares": 9}, {"select": "4a:00.0", "passthrough": "on-demand"}
    config.update(*conflict)
    message = sandbox.wait_for_condition("ConfigInvalid")["message"]
    assert f"{config.path}:3:3: `passthrough" in message and f"from {config.path}:2:3" in message
    config.update(key="misnamed.yaml")
    assert sandbox.wait_for_condition("ConfigMissing")["status"] == "False"
    with pytest.raises(PluginError, match="gpu-0"):
        sandbox.prepare(sandbox.allocate("intruder", "gpu-0"), timeout=3)
    wait_for_shares(sandbox, good)
    assert f"open {node.addresses[0]}" not in node.hardware.logged("nvml")

    config.update()
    sandbox.wait_for_condition("Ready")
    wait_for_shares(sandbox, dict.fromkeys(("gpu-0", "gpu-1", "gpu-2")))
