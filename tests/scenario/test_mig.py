"""Static and dynamic MIG, judged by the simulated hardware and by what is published."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

from plugin.sim.boards import A100
from plugin.sim.node import h100s
from tests.support.dividing import (
    DYNAMIC,
    ONE_G,
    THREE_G,
    TWO_G,
    hardware,
    layout,
    refusal,
    swap_driver,
    wait_for_device,
    wait_for_event,
)


def a100s(*modes):
    gpus = h100s(len(modes))
    for gpu, mode in zip(gpus, modes, strict=True):
        gpu.board, gpu.mig_enabled = A100, mode
    return gpus


def capabilities(container):
    return sorted(int(n) for n in re.findall(r"nvidia-cap(\d+)", " ".join(container.nodes)))


def set_busy(node, busy):
    with node.hardware.edit() as state:
        state.gpus[node.addresses[0]].instances[0].busy = busy


def test_case_28_an_administrators_instances_are_followed(build):
    node, sandbox = build(a100s(True, False))
    administrator = node.mig(node.addresses[0])
    sandbox.start()
    sandbox.wait_for_devices("gpu-1")
    assert "has no instances" in wait_for_event(sandbox, "GpuUnavailable")

    small = administrator.create("1g.5gb", 6)
    sandbox.wait_for_devices("gpu-1", "gpu-0-mig-1g5gb-19-6")
    administrator.create("3g.20gb", 0)
    administrator.create_compute_instance(administrator.create_gpu_instance("2g.10gb", 4), 1)
    administrator.destroy(small)
    sandbox.wait_for_devices("gpu-1", "gpu-0-mig-3g20gb-9-0")
    assert "GPU instance 3 of gpu-0" in wait_for_event(sandbox, "InstanceUnusable")

    made = node.hardware.logged("changes")
    claim = sandbox.allocate("static", "gpu-0-mig-3g20gb-9-0")
    container = sandbox.prepare(claim)
    assert capabilities(container) == [21, 22]
    assert "/dev/nvidia0" in container.nodes
    sandbox.unprepare(claim)
    for gone in ("gpu-0-mig-1g5gb-19-6", "gpu-0"):
        assert "has gpu-0-mig-3g20gb-9-0" in refusal(sandbox, sandbox.allocate(gone, gone), 3)
    assert node.hardware.logged("changes") == made


def test_case_27_ampere_keeps_its_mode_and_an_administrators_instances(build):
    gpus = a100s(True, False)
    gpus[1].mig_pending = True
    node, sandbox = build(gpus)
    node.mig(node.addresses[0]).create("4g.20gb", 0)
    node.mig(node.addresses[0]).create("2g.10gb", 4)
    made = node.hardware.logged("changes")
    sandbox.start(DYNAMIC)

    theirs, free = "gpu-0-mig-4g20gb-5-0", "gpu-0-mig-1g5gb-19-6"
    others = "gpu-0-mig-2g10gb-14-4", "gpu-0-mig-1g5gb-me-20-6", "gpu-0-mig-1g10gb-15-6"
    sandbox.wait_for_devices("gpu-1", theirs, free, *others)
    assert re.match("gpu-1 .* needs a reset", wait_for_event(sandbox, "ResetNeeded"))
    assert node.hardware.logged("changes") == made

    claim = sandbox.allocate("both", theirs, free)
    assert len(capabilities(sandbox.prepare(claim))) == 4
    sandbox.unprepare(claim)
    assert layout(node) == {0: "4g.20gb", 4: "2g.10gb"}
    changes = node.hardware.logged("changes")[len(made) :]
    assert [line.split()[2] for line in changes] == ["create", "fill", "empty", "destroy"]


def test_partitions_come_and_go_with_their_claims_and_with_no_write_to_the_api(build):
    node, sandbox = build(h100s(1))
    sandbox.start(DYNAMIC)
    wait_for_device(sandbox, "gpu-0")
    published = sandbox.slices()  # Any write would change a resourceVersion.

    first, second = sandbox.allocate("first", ONE_G), sandbox.allocate("second", THREE_G)
    with ThreadPoolExecutor() as pool:
        granted = [capabilities(c) for c in pool.map(sandbox.prepare, (first, second))]
    assert sorted(granted) == [[12, 13], [21, 22]]
    assert layout(node) == {0: "1g.10gb", 4: "3g.40gb"}

    overlapping, whole = sandbox.allocate("overlap", TWO_G), sandbox.allocate("whole", "gpu-0")
    assert "held by claim default/first" in refusal(sandbox, overlapping, 3)
    assert "held by claim" in refusal(sandbox, whole, 3)
    monitor = sandbox.prepare(sandbox.allocate("monitor", "gpu-0", TWO_G, admin=True))
    assert "/dev/nvidia0" in monitor.nodes

    sandbox.unprepare(first)
    assert layout(node) == {4: "3g.40gb"}
    sandbox.stop(signal.SIGKILL)
    sandbox.start(DYNAMIC)
    assert capabilities(sandbox.prepare(second)) == granted[1]
    sandbox.unprepare(second)
    assert layout(node) is None
    assert capabilities(sandbox.prepare(whole)) == []
    assert sandbox.slices() == published


def test_what_an_administrator_adds_or_replaces_outlives_our_claim(build):
    node, sandbox = build(h100s(1))
    administrator = node.mig(node.addresses[0])
    sandbox.start(DYNAMIC)
    claim = sandbox.allocate("ours", ONE_G)
    sandbox.prepare(claim)

    administrator.destroy(hardware(node).instances[0].gi)
    administrator.create("3g.40gb", 4)
    administrator.create("1g.10gb", 0)
    sandbox.prepare(claim)
    sandbox.unprepare(claim)

    assert layout(node) == {0: "1g.10gb", 4: "3g.40gb"}
    sandbox.wait_for(lambda: {"gpu-0", TWO_G}.isdisjoint(sandbox.devices()), "overlaps to go")
    assert {ONE_G, THREE_G, "gpu-0-mig-2g20gb-14-2"} <= sandbox.devices().keys()


def test_a_busy_gpu_refuses_the_mode_and_a_busy_instance_is_destroyed_later(build):
    node, sandbox = build(h100s(2))
    sandbox.start(DYNAMIC)
    wait_for_device(sandbox, "gpu-0")
    claim = sandbox.allocate("lingering", ONE_G)
    with node.holding("/dev/nvidia0", pid=4711, name="dcgm-exporter"):
        assert "MIG mode does not change" in refusal(sandbox, claim, 15)
        assert layout(node) is None

    sandbox.prepare(claim)
    set_busy(node, True)
    sandbox.unprepare(claim)
    assert layout(node) == {0: "1g.10gb"}
    sandbox.wait_for(lambda: ONE_G not in sandbox.devices(), "the GPU to be withdrawn")
    wait_for_device(sandbox, "gpu-1")
    assert "destroy the MIG instance" in wait_for_event(sandbox, "GpuUnavailable")

    set_busy(node, False)
    wait_for_device(sandbox, "gpu-0")
    sandbox.wait_for(lambda: not hardware(node).mig_enabled, "the pending undo")


def test_case_12_a_partition_is_made_again_after_a_new_driver_or_a_reboot(build):
    gpus = h100s(1)
    gpus[0].mig_enabled = True  # An administrator's doing, which the next driver forgets.
    node, sandbox = build(gpus)
    sandbox.start(DYNAMIC)
    claim = sandbox.allocate("again", THREE_G)
    sandbox.prepare(claim)

    swap_driver(node, sandbox)
    assert layout(node) is None
    sandbox.prepare(claim)
    assert layout(node) == {4: "3g.40gb"}
    sandbox.unprepare(claim)
    assert layout(node) is None

    sandbox.prepare(claim)
    sandbox.stop(signal.SIGKILL)
    node.reboot()
    sandbox.start(DYNAMIC)
    assert layout(node) is None
    assert capabilities(sandbox.prepare(claim)) == [12, 13]
    assert layout(node) == {4: "3g.40gb"}


def test_unprepare_needs_no_driver_and_the_undo_follows_when_it_is_back(build):
    node, sandbox = build(h100s(1))
    sandbox.start(DYNAMIC)
    claim = sandbox.allocate("orphan", ONE_G)
    sandbox.prepare(claim)
    away = node.driver_root.rename(node.root / "away")
    sandbox.wait_for_condition("DriverMissing")

    sandbox.unprepare(claim)
    assert list(sandbox.cdi_dir.iterdir()) == []
    assert layout(node) == {0: "1g.10gb"}

    away.rename(node.driver_root)
    sandbox.wait_for(lambda: not hardware(node).mig_enabled, "the pending undo")


def test_a_server_that_drops_counters_and_shares_is_never_sent_overlapping_devices(build):
    gpus = h100s(2)
    gpus[0].mig_enabled = True
    node, sandbox = build(gpus)
    node.mig(node.addresses[0]).create("3g.40gb", 4)
    sandbox.api.drops = {"sharedCounters", "consumesCounters"}
    sandbox.api.drops |= {"allowMultipleAllocations", "requestPolicy"}
    ever = set()
    sandbox.api.intercept = lambda *_: ever.update(sandbox.devices())
    sandbox.start(DYNAMIC, "--consumable-shares=4")

    assert "DRAPartitionableDevices" in wait_for_event(sandbox, "DynamicMigOff")
    assert "DRAConsumableCapacity" in wait_for_event(sandbox, "SharesOff")
    sandbox.wait_for_devices(THREE_G, "gpu-1")
    assert ever <= {THREE_G, "gpu-1"}

    sandbox.api.stop()
    sandbox.api.drops, sandbox.api.minor = set(), 35
    sandbox.api.start()
    wait_for_device(sandbox, "gpu-1-mig-7g80gb-0-0")
    assert "devices" not in sandbox.slices()[0]["spec"]


def test_an_unprivileged_plugin_still_serves_a_gpu_whose_mig_mode_is_off(build):
    gpus = h100s(2)
    gpus[0].mig_enabled = True
    for gpu in gpus:
        gpu.faults = {"nvmlDeviceGetGpuInstancePossiblePlacements_v2": "NO_PERMISSION"}
    _, sandbox = build(gpus)
    sandbox.start()
    assert "Insufficient Permissions" in wait_for_event(sandbox, "GpuUnavailable")
    sandbox.wait_for_devices("gpu-1")
