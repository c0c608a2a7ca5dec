"""Prepare and unprepare, over the kubelet's protocol."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.sim.container import create_container
from plugin.sim.node import h100s
from plugin.sim.sandbox import NODE_NAME, opaque
from tests.support.health import remove_device_file
from tests.support.traces import leftovers


@pytest.mark.parametrize("version", ["v1.DRAPlugin", "v1beta1.DRAPlugin"])
def test_prepare_and_unprepare_can_be_repeated(running, version):
    _, sandbox = running
    sandbox.kubelet.version = version
    claim = sandbox.allocate("job", "gpu-0", "gpu-1", requests=["main", "extra/large"])

    answer = sandbox.kubelet.prepare(claim)[claim.uid]
    assert [
        (d.request_names, d.pool_name, d.device_name, d.cdi_device_ids) for d in answer.devices
    ] == [
        (["main"], NODE_NAME, "gpu-0", [f"k8s.gpu.nvidia.com/claim={claim.uid}-gpu-0"]),
        (["extra"], NODE_NAME, "gpu-1", [f"k8s.gpu.nvidia.com/claim={claim.uid}-gpu-1"]),
    ]
    assert sandbox.kubelet.prepare(claim)[claim.uid] == answer
    nodes = sandbox.prepare(claim, request="extra").nodes
    assert "/dev/nvidia1" in nodes and "/dev/nvidia0" not in nodes

    sandbox.unprepare(claim)
    sandbox.unprepare(claim)
    assert leftovers(sandbox) == []


def test_each_bad_claim_fails_alone_and_leaves_nothing(running):
    _, sandbox = running
    objects = sandbox.api.objects
    unallocated = sandbox.allocate("unallocated", "gpu-1")
    objects.change("resourceclaims/default", "unallocated", lambda claim: claim.pop("status"))
    typo = opaque("GpuConfig", sharnig={})
    bad = {
        ClaimRef("default", "missing", "uid-1"): "does not exist",
        unallocated: "not allocated",
        replace(sandbox.allocate("recreated", "gpu-1"), uid="uid-2"): "created again",
        sandbox.allocate("unknown", "gpu-1", "gpu-9"): "no device 'gpu-9'",
        sandbox.allocate("typo", "gpu-1", config=[typo]): "unknown field `sharnig`",
        sandbox.allocate(
            "kind", "gpu-vfio-2", config=[opaque("GpuConfig", "gpu")]
        ): "a vfio device",
        sandbox.allocate("request", "gpu-vfio-2", requests=["../up"]): "not a valid",
        ClaimRef("default", "good", "../../escape"): "unfit for a file name",
        ClaimRef("default", "a/../b", "uid-3"): "not a valid",
    }
    good = sandbox.allocate("good", "gpu-0")

    answers = sandbox.kubelet.prepare(good, *bad)
    assert answers.keys() == {claim.uid for claim in (good, *bad)}
    for claim, cause in bad.items():
        assert answers[claim.uid].error.startswith(f"claim {claim}: ")
        assert cause in answers[claim.uid].error
    assert (
        "/dev/nvidia0"
        in create_container(sandbox.cdi_dir, answers[good.uid].devices[0].cdi_device_ids).nodes
    )

    sandbox.unprepare(good)
    assert leftovers(sandbox) == []
    assert not any(answer.error for answer in sandbox.kubelet.unprepare(*bad).values())


def test_devices_of_other_drivers_are_not_ours_to_prepare(running):
    _, sandbox = running
    claim = sandbox.allocate("job", "nic-0", "gpu-0")
    sandbox.api.objects.change(
        "resourceclaims/default",
        "job",
        lambda c: c["status"]["allocation"]["devices"]["results"][0].update(driver="net.example"),
    )
    assert [d.device_name for d in sandbox.kubelet.prepare(claim)[claim.uid].devices] == ["gpu-0"]


def test_a_missing_device_file_fails_the_claim(running):
    node, sandbox = running
    remove_device_file(node, "nvidia1")
    with pytest.raises(
        PluginError, match=r"gpu-1 \(0000:3b:00.0\): \S+/dev/nvidia1 does not exist"
    ):
        sandbox.prepare(sandbox.allocate("job", "gpu-0", "gpu-1"), timeout=3)
    assert leftovers(sandbox) == []


def test_case_12_after_a_reboot_the_claim_is_set_up_from_current_facts(running):
    node, sandbox = running
    claim, abandoned = sandbox.allocate("job", "gpu-0"), sandbox.allocate("abandoned", "gpu-1")
    sandbox.prepare(claim)
    sandbox.prepare(abandoned)
    sandbox.stop(signal.SIGKILL)
    node.new_boot_id()
    node.rebind(node.addresses[0], None)
    sandbox.start()

    assert leftovers(sandbox) == []
    with pytest.raises(PluginError, match="bound to no driver"):
        sandbox.prepare(claim, timeout=3)
    node.rebind(node.addresses[0], "nvidia")
    assert "/dev/nvidia0" in sandbox.prepare(claim).nodes
    assert "/dev/nvidia1" in sandbox.prepare(sandbox.allocate("successor", "gpu-1")).nodes


def test_case_12_a_record_alone_is_never_success(running):
    node, sandbox = running
    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)
    node.rebind(node.addresses[0], None)
    with pytest.raises(PluginError, match="bound to no driver"):
        sandbox.prepare(claim, timeout=3)


@pytest.mark.parametrize("restart", [False, True])
def test_case_14_a_held_gpu_is_refused_until_its_holder_is_unprepared(running, restart):
    _, sandbox = running
    first, second = sandbox.allocate("first", "gpu-0"), sandbox.allocate("second", "gpu-0")
    sandbox.prepare(first)
    if restart:
        sandbox.stop(signal.SIGKILL)
        sandbox.start()

    with pytest.raises(
        PluginError, match=r"gpu-0 \(0000:1a:00.0\) is still held by claim default/first"
    ):
        sandbox.prepare(second, timeout=3)
    sandbox.unprepare(first)
    assert "/dev/nvidia0" in sandbox.prepare(second).nodes


def test_of_rivals_that_arrive_together_exactly_one_gets_the_gpu(running):
    _, sandbox = running
    rivals = [sandbox.allocate(f"rival-{n}", "gpu-0") for n in range(8)]
    errors = [answer.error for answer in sandbox.kubelet.prepare(*rivals, timeout=6).values()]
    assert errors.count("") == 1


def test_case_15_one_slow_prepare_holds_up_no_other(build):
    node, sandbox = build(h100s(8))
    sandbox.start()
    sandbox.wait_for_devices(*(f"gpu-{n}" for n in range(8)))
    claims = [sandbox.allocate(f"job-{n}", f"gpu-{n}") for n in range(8)]
    with node.hardware.edit() as state:
        state.gpus[node.addresses[0]].faults = {"*": "hang"}
    node.rebind(node.addresses[0], "nvidia")

    with ThreadPoolExecutor(8) as pool:
        slow, *others = (pool.submit(sandbox.prepare, claim) for claim in claims)
        for number, other in enumerate(others, start=1):
            assert f"/dev/nvidia{number}" in other.result().nodes
        assert sandbox.kubelet.register() and not slow.done()
        with node.hardware.edit() as state:
            state.gpus[node.addresses[0]].faults = {}
        assert "/dev/nvidia0" in slow.result().nodes


def test_admin_access_neither_holds_nor_waits(running):
    _, sandbox = running
    before = sandbox.allocate("before", "gpu-0", "gpu-1", admin=True)
    after = sandbox.allocate("after", "gpu-0", admin=True)
    for claim in (before, sandbox.allocate("job", "gpu-0"), after):
        assert "/dev/nvidia0" in sandbox.prepare(claim).nodes


def test_admin_access_outlives_a_gpu_but_needs_the_driver(running):
    node, sandbox = running
    node.kernel.device(node.addresses[0]).unlink()
    claim = sandbox.allocate("monitor", "gpu-0", "gpu-1", admin=True)
    nodes = sandbox.prepare(claim).nodes
    assert "/dev/nvidia1" in nodes and "/dev/nvidia0" not in nodes

    shutil.rmtree(node.driver_root)
    with pytest.raises(PluginError, match="driver is missing"):
        sandbox.prepare(claim, timeout=3)


def test_a_prepared_claim_needs_no_api_server(running):
    _, sandbox = running
    claim, new = sandbox.allocate("job", "gpu-0"), sandbox.allocate("new", "gpu-1")
    expected = sandbox.prepare(claim)
    sandbox.api.stop()
    sandbox.stop()
    shutil.rmtree(sandbox.cdi_dir)
    sandbox.start()

    assert sandbox.prepare(claim) == expected
    with pytest.raises(PluginError, match="cannot reach the API server"):
        sandbox.prepare(new, timeout=3)
    sandbox.unprepare(claim)
    assert leftovers(sandbox) == []


def test_a_slow_api_server_gets_an_answer_before_the_kubelets_deadline(running):
    _, sandbox = running
    released = threading.Event()
    sandbox.api.intercept = lambda _, path: path.endswith("/slow") and released.wait(60)
    try:
        with pytest.raises(PluginError, match="timed out"):
            sandbox.prepare(sandbox.allocate("slow", "gpu-0"), timeout=8)
    finally:
        released.set()


def test_a_damaged_record_is_set_aside_and_its_pod_can_still_finish(running):
    _, sandbox = running
    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)
    sandbox.stop()
    [record] = sandbox.data_dir.glob("claims/*/*.json")
    record.write_bytes(record.read_bytes()[:40])
    sandbox.start()

    sandbox.wait_for(lambda: "StateDamaged" in sandbox.log, "the warning")
    with pytest.raises(PluginError, match=f"still held by .*{claim.uid}"):
        sandbox.prepare(sandbox.allocate("rival", "gpu-0"), timeout=3)
    sandbox.unprepare(claim)
    assert [path.suffix for path in leftovers(sandbox)] == [".damaged"]


def test_log_lines_carry_the_claim(build):
    _, sandbox = build()
    sandbox.start("--logging-format=json")
    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)
    [line] = [line for line in map(json.loads, sandbox.log.splitlines()) if "claim" in line]
    assert (line["claim"], line["uid"]) == ("default/job", claim.uid)


def test_case_19_the_kubelet_is_pointed_at_the_socket_wherever_its_root_is(build):
    node, sandbox = build()
    root = node.root / "var/snap/microk8s/common/var/lib/kubelet"
    sandbox.start(f"--kubelet-plugins-directory-path={root}/plugins")

    info = sandbox.kubelet.info
    assert (info.type, info.name) == ("DRAPlugin", "gpu.nvidia.com")
    assert info.endpoint == f"{root}/plugins/gpu.nvidia.com/dra.sock"
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes


def test_deleted_sockets_are_made_again(running):
    _, sandbox = running
    for socket in (sandbox.data_dir / "dra.sock", *sandbox.registry_dir.iterdir()):
        socket.unlink(missing_ok=True)
    sandbox.wait_for((sandbox.data_dir / "dra.sock").exists, "the DRA socket")
    sandbox.wait_for(sandbox.kubelet.register, "registration")
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
