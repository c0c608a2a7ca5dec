"""What is learnt of a GPU that nobody uses, and how seldom it is opened for that."""

import time

import pytest

from plugin.sim.boards import A100
from plugin.sim.node import h100s
from tests.support.dividing import DYNAMIC, refusal
from tests.support.health import (
    alter,
    nvml_calls,
    persistent,
    taints,
    wait_for_probes,
    wait_for_xids,
)

OFTEN, NEVER = "--idle-check-interval=0.2", "--idle-check-interval=0"


def slice_writes(sandbox):
    requests = sandbox.api.requests
    return sum(method in ("POST", "PUT") and "resourceslices" in path for method, path in requests)


def test_a_gpu_that_already_needs_a_reset_is_never_offered(build):
    gpus = h100s(2)
    gpus[1].recovery_action = 1
    node, sandbox = build(gpus)
    sandbox.start(NEVER)
    assert "nvidia-smi -r" in refusal(sandbox, sandbox.allocate("job", "gpu-1"), timeout=9)
    wait_for_xids(sandbox, {"gpu-1": None})

    versions = sandbox.api.objects.watch("resourceslices", "", 0)
    devices = (d for event in versions for d in event["object"]["spec"].get("devices", []))
    assert next(device for device in devices if device["name"] == "gpu-1")["taints"]
    node.kernel.reset(gpus[1].address)
    wait_for_xids(sandbox, {})


def test_every_sign_in_nvml_withdraws_an_idle_gpu(build):
    node, sandbox = build(h100s(5))
    sandbox.start(OFTEN)
    sandbox.wait_for(lambda: len(sandbox.devices()) == 5, "the GPUs")
    _, asking, lost, waiting, broken = node.addresses
    alter(node, asking, recovery_action=2)
    alter(node, lost, faults={"*": "GPU_IS_LOST"})
    alter(node, waiting, faults={"nvmlDeviceGetTotalEnergyConsumption": "RESET_REQUIRED"})
    alter(node, broken, faults={"*": "UNKNOWN"})
    wait_for_xids(sandbox, dict.fromkeys(["gpu-1", "gpu-2", "gpu-3"]))
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")


def test_an_error_in_the_drivers_log_has_nvml_asked_at_once(build):
    node, sandbox = build(h100s(2))
    sound, failed = node.addresses
    sandbox.start(NEVER)
    sandbox.wait_for_devices("gpu-0", "gpu-1")

    alter(node, failed, faults={"*": "NOT_FOUND"})
    for address in node.addresses:
        node.kernel.log(f"NVRM: GPU {address}: RmInitAdapter failed! (0x62:0x40:2015)")
    sandbox.wait_for_devices("gpu-0")
    sandbox.wait_for(lambda: nvml_calls(node, "checkup", sound) == 2, "a probe")
    alter(node, failed, faults={})
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    assert taints(sandbox) == {}


def test_a_gpu_that_is_slow_to_open_is_checked_less_often_and_its_offer_holds(build):
    """Its MIG mode is on with no instances, as an A100's is under dynamic MIG."""
    gpus = h100s(3)
    for gpu in gpus:
        gpu.board, gpu.mig_enabled, gpu.start_seconds = A100, True, 2.4
    gpus[0].persistence = "kernel"
    node, sandbox = build(gpus)
    warm, *cold = node.addresses
    sandbox.start(DYNAMIC, "--idle-check-interval=60", "--nvml-timeout=4")

    def is_published():
        pools = [item["spec"]["pool"] for item in sandbox.slices()]
        return len(pools) == len(gpus) and all(pool == pools[0] for pool in pools)

    sandbox.wait_for(is_published, "a slice for each GPU, in one generation")
    writes, checks = slice_writes(sandbox), nvml_calls(node, "open", warm)

    sandbox.wait_for(lambda: nvml_calls(node, "open", warm) > checks, "the warm GPU's next check")
    assert [nvml_calls(node, "open", address) for address in cold] == [1, 1]
    assert slice_writes(sandbox) == writes


def test_checks_pass_over_a_gpu_that_is_excluded_by_name(build):
    node, sandbox = build(h100s(2))
    served, excluded = node.addresses
    uuid = node.hardware.read().gpus[excluded].uuid
    config = node.put("roles.yaml", f"gpus: [{{select: {uuid}, exclude: true}}]")
    sandbox.start(OFTEN, f"--node-config={config}")
    wait_for_probes(node, sandbox, served)
    assert nvml_calls(node, "open", excluded) == 1  # To learn its UUID.


@pytest.mark.parametrize("persistence_returns", [False, True])
def test_a_counter_that_restarts_with_persistence_mode_off_is_no_reset(build, persistence_returns):
    node, sandbox = build(persistent(h100s(1)))
    [address] = node.addresses
    sandbox.start()
    sandbox.wait_for_devices("gpu-0")
    node.kernel.log_xid(address, 109)
    wait_for_probes(node, sandbox, address)

    alter(node, address, persistence="off")
    wait_for_probes(node, sandbox, address)
    if persistence_returns:
        alter(node, address, persistence="kernel", powered_at=time.time())
        wait_for_probes(node, sandbox, address)
    assert taints(sandbox).keys() == {"gpu-0"}


def test_a_harmless_line_at_each_start_of_the_gpu_earns_one_probe(build):
    node, sandbox = build(h100s(2))
    chatty, other = node.addresses
    sandbox.start(NEVER)
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    line = "NVRM: GPU {}: Failed to enable MSI; falling back to PCIe virtual-wire interrupts."

    node.kernel.log(line.format(chatty))
    sandbox.wait_for(lambda: nvml_calls(node, "checkup", chatty) == 2, "a probe")
    for address in (chatty, other):
        node.kernel.log(line.format(address))
    sandbox.wait_for(lambda: nvml_calls(node, "checkup", other) == 2, "the lines to be read")
    assert sandbox.log.count(f"({chatty}) is to be probed") == 1
