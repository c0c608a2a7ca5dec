"""Time slices and consumable shares, and the roles and attributes that go with them."""

from plugin.sim.boards import P4
from plugin.sim.node import h100s
from plugin.sim.sandbox import opaque
from tests.support.dividing import (
    ONE_G,
    hardware,
    layout,
    mps,
    refusal,
    roles,
    sliced,
    swap_driver,
    wait_for_device,
    wait_for_event,
)

SHORT, MEDIUM, LONG = 1, 2, 3
EXCLUSIVE = 3


def settings(node):
    return hardware(node).time_slice, hardware(node).compute_mode


def test_case_23_a_p4_refuses_only_what_it_cannot_do(build):
    gpus = h100s(1)
    gpus[0].board = P4
    node, sandbox = build(gpus)
    sandbox.start()
    for name, config in ("plain", []), ("default", sliced("Default")):
        sandbox.prepare(claim := sandbox.allocate(name, "gpu-0", config=config))
        sandbox.unprepare(claim)

    message = refusal(sandbox, sandbox.allocate("long", "gpu-0", config=sliced("Long")))
    assert "gpu-0 (0000:1a:00.0): it cannot set its time slice to Long" in message
    assert node.hardware.logged("changes") == []
    several = sandbox.allocate("several", "gpu-0", config=mps(multiUser=True))
    assert "multiUser needs compute capability 7.0" in refusal(sandbox, several)
    assert settings(node) == (0, 0)


def test_settings_go_back_after_their_last_user_and_only_while_they_are_ours(build):
    gpus = h100s(1)
    gpus[0].time_slice, gpus[0].compute_mode = SHORT, EXCLUSIVE
    node, sandbox = build(gpus)
    sandbox.start("--consumable-shares=4")
    first, second = (
        sandbox.allocate(name, "gpu-0", config=sliced("Long"), shared=True) for name in "ab"
    )
    sandbox.prepare(first)
    assert "/dev/nvidia0" in sandbox.prepare(second).nodes
    assert settings(node) == (LONG, 0)

    other = sandbox.allocate("other", "gpu-0", config=sliced("Short"), shared=True)
    assert "whose `sharing` differs" in refusal(sandbox, other, 3)
    assert "still held" in refusal(sandbox, sandbox.allocate("alone", "gpu-0"), 3)
    server = sandbox.allocate("server", "gpu-0", config=mps(), shared=True)
    assert "MPS would lock out" in refusal(sandbox, server)
    sandbox.prepare(sandbox.allocate("monitor", "gpu-0", config=sliced("Medium"), admin=True))
    sandbox.unprepare(first)
    assert settings(node) == (LONG, 0)
    sandbox.unprepare(second)
    assert settings(node) == (SHORT, EXCLUSIVE)

    sandbox.prepare(first)
    with node.hardware.edit() as state:
        state.gpus[node.addresses[0]].time_slice = MEDIUM
    sandbox.unprepare(first)
    assert settings(node) == (MEDIUM, EXCLUSIVE)


def test_case_12_a_setting_is_made_again_for_a_new_driver_and_needs_no_undo_without_one(build):
    node, sandbox = build(h100s(1))
    sandbox.start()
    claim = sandbox.allocate("again", "gpu-0", config=sliced("Long"))
    sandbox.prepare(claim)
    swap_driver(node, sandbox)
    assert settings(node) == (0, 0)
    sandbox.prepare(claim)
    assert settings(node) == (LONG, 0)

    made = node.hardware.logged("changes")
    node.kernel.unload_nvidia()
    sandbox.wait_for_devices()
    sandbox.unprepare(claim)
    node.load_driver("570.133.20")
    sandbox.wait_for_devices("gpu-0")
    assert node.hardware.logged("changes") == made


def test_a_shared_partition_lasts_until_its_last_claim_ends(build):
    node, sandbox = build(h100s(1))
    sandbox.start(roles(node, {"select": "*", "mig": "dynamic", "shares": "memory"}))
    first, second = (sandbox.allocate(name, ONE_G, shared=True) for name in "ab")
    assert sandbox.prepare(first).nodes == sandbox.prepare(second).nodes
    sandbox.unprepare(first)
    assert layout(node) == {0: "1g.10gb"}
    sandbox.unprepare(second)
    assert layout(node) is None


def test_case_30_each_gpu_has_its_own_role_and_case_31_linked_gpus_match(build):
    gpus = h100s(5)
    for a, b in (0, 1), (1, 0), (2, 3), (3, 2):
        gpus[a].nvlinks = {gpus[b].address: 12}
    node, sandbox = build(gpus)
    sandbox.start(
        roles(
            node,
            {"select": gpus[4].address, "exclude": True},
            {"select": gpus[2].uuid, "shares": 2},
            {"select": [gpus[3].address, "0000:ff:00.0"], "shares": 8},
        )
    )
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")
    assert "0000:ff:00.0" in wait_for_event(sandbox, "SelectorUnmatched")
    assert f"open {gpus[4].address}" not in node.hardware.logged("nvml")

    [item] = sandbox.slices()
    assert [
        (device.get("allowMultipleAllocations"), device["capacity"].get("shares", {}).get("value"))
        for device in item["spec"]["devices"]
    ] == [(None, None), (None, None), (True, "2"), (True, "8")]
    domains = [device["nvlinkDomain"] for device in sandbox.devices().values()]
    assert domains == [gpus[0].address] * 2 + [gpus[2].address] * 2


def test_a_gate_that_is_false_refuses_claims_that_need_it(build):
    node, sandbox = build(h100s(1))
    sandbox.start("--feature-gates=MPSSupport=false,TimeSlicingSettings=false,DynamicMIG=false")
    wait_for_device(sandbox, "gpu-0")
    assert list(sandbox.devices()) == ["gpu-0"]
    for gate, config in ("MPSSupport", mps()), ("TimeSlicingSettings", sliced("Long")):
        claim = sandbox.allocate(gate.lower(), "gpu-0", config=config)
        assert f"the gate {gate} is off" in refusal(sandbox, claim)
    sandbox.prepare(sandbox.allocate("plain", "gpu-0"))
    assert node.hardware.logged("changes") == []


def test_b7_claims_that_spell_the_default_time_slice_differently_share_a_gpu(build):
    node, sandbox = build(h100s(1))
    sandbox.start(roles(node, {"select": "*", "shares": 8}))
    spellings = (
        [opaque("GpuConfig", sharing={"strategy": "TimeSlicing"})],
        [],
        sliced("Default"),
        [opaque("GpuConfig", sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {}})],
    )
    for n, config in enumerate(spellings):
        claim = sandbox.allocate(f"job-{n}", "gpu-0", config=config, shared=True)
        assert "/dev/nvidia0" in sandbox.prepare(claim).nodes
    other = sandbox.allocate("other", "gpu-0", config=sliced("Long"), shared=True)
    assert "whose `sharing` differs" in refusal(sandbox, other, timeout=6)
