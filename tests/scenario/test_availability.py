"""The slices, the device lists, the metrics and the commands agree on each GPU."""

import json

import pytest

from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, VFIO, launch, uuids, wait_for_offer
from tests.support.dividing import DYNAMIC, hardware, refusal, sliced
from tests.support.health import alter
from tests.support.probes import Probes


def described(sandbox):
    return json.loads(sandbox.run("devices", "-o", "json").stdout)["gpus"]


def doctors_view(sandbox):
    findings = json.loads(sandbox.run("doctor", "-o", "json").stdout)["findings"]
    return [(f["status"], f["message"]) for f in findings if f["check"] == "GPUs"]


def assert_second_is_withheld(node, sandbox, probes, reason):
    def is_decided():
        return [gpu["reason"] for gpu in described(sandbox)] == ["Available", reason]

    sandbox.wait_for(is_decided, reason)
    available = [probes.metric("gpu_dra_gpu_available", address=a) for a in node.addresses]
    assert available == [1, 0]
    labels = {"address": node.addresses[1], "state": "withheld", "reason": reason}
    assert probes.metric("gpu_dra_gpu_state", **labels) == 1
    _, second = described(sandbox)
    assert (second["devices"], second["state"]) == ([], "withheld")
    assert (
        "fail",
        f"gpu-1 ({node.addresses[1]}) is not on offer: {second['whyNot']}",
    ) in doctors_view(sandbox)


@pytest.fixture
def one_empty(build):
    """The second GPU is in MIG mode, with no instances."""
    gpus = h100s(2)
    gpus[1].mig_enabled = True
    return build(gpus)


def test_b1_a_prebound_gpu_that_a_pod_has_from_the_device_plugin_is_shown_as_held(build):
    node, sandbox = build(h100s(1, prebound=[0]))
    launch(sandbox)
    wait_for_offer(sandbox, {VFIO: node.addresses})
    sandbox.device_manager.allocate("vm", VFIO, *node.addresses)
    sandbox.wait_for(lambda: described(sandbox)[0]["holders"], "its holder")
    [gpu] = described(sandbox)
    assert (gpu["holders"], gpu["whyNot"], gpu["devices"]) == (["pod default/vm"], None, [VFIO])


def test_b2_a_gpu_with_no_mig_instances_is_unavailable_to_the_device_plugin(one_empty):
    node, sandbox = one_empty
    probes = launch(sandbox, "--mig-strategy=mixed")
    wait_for_offer(sandbox, {GPU: uuids(node)[:1]})
    assert_second_is_withheld(node, sandbox, probes, "NoMigInstances")


def test_b2_and_to_dra(one_empty):
    node, sandbox = one_empty
    sandbox.start(*(probes := Probes()).flags)
    sandbox.wait_for_devices("gpu-0")
    assert_second_is_withheld(node, sandbox, probes, "NoMigInstances")


def test_b2_and_to_dynamic_mig_on_a_server_that_drops_counters(one_empty):
    node, sandbox = one_empty
    sandbox.api.drops = {"sharedCounters", "consumesCounters"}
    sandbox.start(DYNAMIC, *(probes := Probes()).flags)
    sandbox.wait_for_devices("gpu-0")
    assert_second_is_withheld(node, sandbox, probes, "CountersDropped")
    assert described(sandbox)[0]["devices"] == ["gpu-0"]


def test_a_device_plugins_pod_keeps_its_gpu_from_a_claim_while_nvml_is_slow_to_answer(build):
    node, sandbox = build(h100s(1))
    sandbox.device_manager.start()
    sandbox.device_manager.pods["trainer"] = GPU, uuids(node)
    sandbox.start()
    sandbox.wait_for(lambda: "from a device plugin" in sandbox.log, "the GPU to be withheld")
    sandbox.stop()
    alter(node, node.addresses[0], start_seconds=2)
    sandbox.start()
    claim = sandbox.allocate("job", "gpu-0", config=sliced("Long"))
    assert "pod default/trainer has it from a device plugin" in refusal(sandbox, claim, timeout=30)
    assert hardware(node).time_slice == 0
