"""Which faults withdraw a GPU from DRA, who is told, and what brings it back."""

import signal

import pytest

from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from protos.health_v1alpha1_pb2 import UNHEALTHY
from tests.support.health import (
    alter,
    nvml_calls,
    persistent,
    taints,
    wait_for_failed_probe,
    wait_for_probes,
    wait_for_xids,
)
from tests.support.probes import Probes
from tests.support.traces import leftovers


def wait_for_unhealthy(sandbox, reports, *names):
    """Their messages, once the health stream has exactly these devices as unhealthy."""

    def reached():
        devices = reports[-1].devices if reports else []
        sick = {d.device.device_name: d.message for d in devices if d.health == UNHEALTHY}
        return devices and sick.keys() == set(names) and [sick]

    return sandbox.wait_for(reached, f"the health stream to blame {names}")[0]


def test_case_24_a_gpu_that_falls_off_the_bus_costs_only_itself(build):
    node, sandbox = build(h100s(4))
    sandbox.api.drops = {"taints"}
    lost = node.addresses[1]
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")
    sandbox.prepare(victim := sandbox.allocate("victim", "gpu-1"))

    node.kernel.log_xid(lost, 79)
    sandbox.wait_for_devices("gpu-0", "gpu-2", "gpu-3")
    pair = sandbox.allocate("pair", "gpu-0", "gpu-2")
    assert {"/dev/nvidia0", "/dev/nvidia2"} <= set(sandbox.prepare(pair).nodes)

    assert sandbox.stop() == 0
    sandbox.start()
    sandbox.prepare(last := sandbox.allocate("last", "gpu-3"))
    sandbox.wait_for(lambda: sandbox.condition()["status"] == "True", "a ready node")
    assert "XID 79" in sandbox.condition()["message"]
    assert "reboot the node" in sandbox.condition()["message"]
    assert sandbox.devices().keys() == {"gpu-0", "gpu-2", "gpu-3"}
    for claim in (victim, pair, last):
        sandbox.unprepare(claim)
    assert leftovers(sandbox) == []

    sandbox.stop()
    node.reboot()
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")


def test_case_25_only_an_xid_that_calls_for_a_reset_withdraws_and_only_a_reset_restores(build):
    node, sandbox = build(persistent(h100s(2)))
    (a, b), probes = node.addresses, Probes()
    sandbox.start(*probes.flags)
    sandbox.wait_for_devices("gpu-0", "gpu-1")

    node.kernel.log_xid(a, 94)
    node.kernel.log_xid(b, 109)
    wait_for_xids(sandbox, {"gpu-1": 109})
    [event] = sandbox.wait_for(lambda: sandbox.events("GpuUnhealthy"), "an Event")
    assert f"gpu-1 ({b}) is withdrawn: it logged XID 109" in event
    assert [probes.metric("gpu_dra_gpu_healthy", address=gpu) for gpu in (a, b)] == [1, 0]
    assert probes.metric("gpu_dra_xids_total", address=a, xid="94", action="application") == 1
    assert probes.metric("gpu_dra_xids_total", address=b, xid="109", action="reset") == 1
    with pytest.raises(PluginError, match="XID 109"):
        sandbox.prepare(sandbox.allocate("too-late", "gpu-1"), timeout=3)

    sandbox.stop(signal.SIGKILL)
    sandbox.start()
    for milder in (13, 43, 154):
        node.kernel.log_xid(b, milder)
    wait_for_probes(node, sandbox, b)
    assert taints(sandbox) == {"gpu-1": "gpu.nvidia.com/xid=109:NoSchedule"}
    sandbox.prepare(sandbox.allocate("on-a", "gpu-0"))

    node.kernel.reset(b)
    wait_for_xids(sandbox, {})
    sandbox.prepare(sandbox.allocate("on-b", "gpu-1"))

    # The kernel's log still has the XID, and a start does not take it for a new one.
    sandbox.stop(signal.SIGKILL)
    sandbox.start(*probes.flags)
    sandbox.wait_for(lambda: probes.metric("gpu_dra_ready"), "readiness")
    assert probes.metric("gpu_dra_gpu_healthy") == 2
    assert probes.metric("gpu_dra_xids_total") == 0


def test_mig_devices_go_with_their_gpu_in_the_slice_and_on_both_health_streams(build):
    node, sandbox = build(h100s(2))
    mig = node.mig(divided := node.addresses[1])
    mig.set_mode(True)
    for start in (0, 4):
        mig.create("3g.40gb", start)
    sandbox.start()
    sandbox.wait_for(lambda: len(sandbox.devices()) == 3, "a GPU and two instances")
    instances = sandbox.devices().keys() - {"gpu-0"}
    offered = set(sandbox.kubelet.info.supported_versions)
    assert {"v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"} <= offered

    with sandbox.kubelet.health("v1") as new, sandbox.kubelet.health("v1alpha1") as old:
        for reports in (new, old):
            wait_for_unhealthy(sandbox, reports)
        node.kernel.log(f"NVRM: Xid (PCI:{divided[:-2]} GPU-I:01 GPU-CI:00): 95, Uncontained")
        wait_for_xids(sandbox, dict.fromkeys(instances, 95))
        for reports in (new, old):
            messages = wait_for_unhealthy(sandbox, reports, *instances)
            assert all("XID 95" in message for message in messages.values())
            listed = {(d.device.pool_name, d.device.device_name) for d in reports[-1].devices}
            assert listed == {("sim-node", name) for name in ("gpu-0", *instances)}
        sandbox.patience = 30  # Less than the time that calls in flight are given.
        assert sandbox.stop() == 0


def test_xids_from_while_we_were_away_count_unless_they_are_history(build):
    node, sandbox = build(h100s(4, prebound=[3]))
    first, reloaded, missed, on_vfio = node.addresses
    for address in (first, on_vfio):
        node.kernel.log_xid(address, 109)
    sandbox.start()
    sandbox.wait_for(lambda: " has recovered" in sandbox.log, "a passed probe")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-vfio-3")
    wait_for_xids(sandbox, {})

    sandbox.stop()
    node.reboot()
    node.kernel.log_xid(reloaded, 119)
    node.kernel.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.133.20")
    node.kernel.log_xid(missed, 48)
    sandbox.start()
    wait_for_probes(node, sandbox, missed)
    wait_for_xids(sandbox, {"gpu-2": 48})

    # A reboot is not enough while the GPU fails its probe.
    sandbox.stop()
    node.reboot()
    alter(node, missed, faults={"nvmlDeviceGetTotalEnergyConsumption": "UNKNOWN"})
    sandbox.start()
    for _ in range(2):
        wait_for_failed_probe(sandbox, missed)
    assert taints(sandbox).keys() == {"gpu-2"}
    alter(node, missed, faults={})
    wait_for_xids(sandbox, {})


def test_the_driver_decides_for_an_unlisted_xid_and_flags_beat_the_table(build):
    node, sandbox = build(h100s(4))
    sound, asked, told, overridden = node.addresses
    sandbox.start("--xid-actions=13=reset,48=application", "--additional-xids-to-ignore=109,x")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")

    for xid in (48, 109, 145):
        node.kernel.log_xid(sound, xid)
    alter(node, asked, recovery_action=4)
    node.kernel.log_xid(asked, 149)
    alter(node, told, faults={"*": "hang"})  # Only the log can tell what this one needs.
    change = "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
    node.kernel.log_xid(told, 154, change)
    node.kernel.log_xid(overridden, 13)
    sandbox.wait_for(lambda: nvml_calls(node, "checkup", sound) > 1, "a probe")
    wait_for_probes(node, sandbox, asked)
    wait_for_xids(sandbox, {"gpu-1": 149, "gpu-2": 154, "gpu-3": 13})
    assert any("XID 154" in e and "reboot the node" in e for e in sandbox.events("GpuUnhealthy"))

    # It is the driver's word that counts here, and not the energy counter.
    alter(node, asked, recovery_action=0)
    # A new binding has initialised the GPU afresh.
    node.rebind(overridden, "nvidia")
    wait_for_xids(sandbox, {"gpu-2": 154})


def test_turning_the_gate_off_clears_faults_and_watches_nothing(build):
    node, sandbox = build(h100s(2))
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    node.kernel.log_xid(node.addresses[0], 109)
    wait_for_xids(sandbox, {"gpu-0": 109})
    sandbox.stop()

    node.kernel.log_xid(node.addresses[1], 109)
    sandbox.start("--feature-gates=NVMLDeviceHealthCheck=false")
    wait_for_xids(sandbox, {})
    sandbox.prepare(sandbox.allocate("both", "gpu-0", "gpu-1"))
    assert not any("Health" in version for version in sandbox.kubelet.info.supported_versions)
