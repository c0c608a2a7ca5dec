"""How faults are learnt of, without holding a GPU open or letting one stall the rest."""

import os

from plugin.sim.node import h100s
from tests.support.health import (
    alter,
    is_open,
    nvml_calls,
    persistent,
    taints,
    wait_for_failed_probe,
    wait_for_probes,
    wait_for_xids,
)
from tests.support.probes import Probes


def test_nvml_watches_a_gpu_only_while_it_is_in_use_and_sound(build):
    node, sandbox = build(persistent(h100s(3)))
    idle, used, brief = node.addresses
    probes = Probes()
    # A folder cannot be read, which is as good as having no right to the kernel's log.
    (node.kernel.dev / "kmsg").unlink()
    (node.kernel.dev / "kmsg").mkdir()
    sandbox.start(*probes.flags, "--idle-check-interval=0")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2")
    sandbox.wait_for(lambda: sandbox.events("KernelLogUnreadable"), "a warning")
    sandbox.prepare(sandbox.allocate("monitor", "gpu-0", admin=True))
    sandbox.prepare(sandbox.allocate("long", "gpu-1"))
    sandbox.prepare(claim := sandbox.allocate("brief", "gpu-2"))
    sandbox.wait_for(lambda: all(nvml_calls(node, "watch", a) for a in (used, brief)), "watchers")
    assert [is_open(node, address) for address in node.addresses] == [False, True, True]

    alter(node, brief, faults={"nvmlEventSetWait_v2": "crash"})
    sandbox.wait_for(lambda: nvml_calls(node, "watch", brief) > 1, "another watcher")
    alter(node, brief, faults={"nvmlEventSetWait_v2": "hang"})
    sandbox.wait_for(lambda: is_open(node, brief), "a watcher that hangs")
    for xid in (31, 120):
        node.hardware.log("xids", f"{used} {xid}")
    wait_for_xids(sandbox, {"gpu-1": 120})
    assert probes.metric("gpu_dra_xids_total", source="nvml") == 2
    assert nvml_calls(node, "watch", used) == 1

    sandbox.unprepare(claim)
    sandbox.wait_for(lambda: not is_open(node, brief), "the idle GPU to be closed")
    # Its claim is still prepared, and yet nothing of ours stands in the way of a reset.
    wait_for_probes(node, sandbox, used)
    sandbox.wait_for(lambda: not is_open(node, used), "the faulty GPU to be closed")
    node.kernel.reset(used)
    wait_for_xids(sandbox, {})
    sandbox.wait_for(lambda: nvml_calls(node, "watch", used) == 2, "the watch to resume")

    alter(node, used, faults={"*": "GPU_IS_LOST"})
    wait_for_xids(sandbox, {"gpu-1": None})
    assert nvml_calls(node, "open", idle) == 1  # To describe it, at the start.
    assert not is_open(node, brief)


def test_a_probe_or_a_read_of_sysfs_that_hangs_costs_that_gpu_only(build):
    node, sandbox = build(h100s(4))
    blocked, hung, crashing, gone = node.addresses
    (config := node.kernel.device(blocked) / "config").unlink()
    os.mkfifo(config)  # As during a reset, a read of it waits.
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")

    alter(node, hung, faults={"nvmlDeviceGetFieldValues": "hang"})
    alter(node, crashing, faults={"nvmlDeviceGetFieldValues": "crash"})
    node.kernel.log_xid(hung, 119)
    node.kernel.log_xid(crashing, 145)
    (node.kernel.device(gone) / "config").write_bytes(b"\xff" * 64)
    wait_for_xids(sandbox, {"gpu-1": 119, "gpu-2": 145, "gpu-3": None})
    sandbox.prepare(sandbox.allocate("spared", "gpu-0"))

    wait_for_failed_probe(sandbox, crashing, "the NVML worker ended")
    assert taints(sandbox).keys() == {"gpu-1", "gpu-2", "gpu-3"}
    alter(node, crashing, faults={})
    node.kernel.reset(gone)
    wait_for_xids(sandbox, {"gpu-1": 119})


def test_a_storm_of_xids_is_one_event_and_hides_no_other_fault(build):
    node, sandbox = build(persistent(h100s(2)))
    (stormy, other), probes = node.addresses, Probes()
    sandbox.start(*probes.flags)
    sandbox.wait_for_devices("gpu-0", "gpu-1")

    storm = [(stormy, xid) for xid in (109, 45, 145, 119)] * 1000 + [(other, 62)]
    records = (
        f"4,{n},0,-;NVRM: Xid (PCI:{a[:-2]}): {xid}, x\n" for n, (a, xid) in enumerate(storm)
    )
    with (node.kernel.dev / "kmsg").open("a") as kmsg:
        kmsg.writelines(records)
    wait_for_xids(sandbox, {"gpu-0": 109, "gpu-1": 62})
    assert probes.metric("gpu_dra_xids_total") == len(storm)
    wait_for_probes(node, sandbox, stormy)
    assert len(sandbox.events("GpuUnhealthy")) == 2
    node.kernel.reset(stormy)
    wait_for_xids(sandbox, {"gpu-1": 62})
