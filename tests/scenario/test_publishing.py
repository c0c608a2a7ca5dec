"""ResourceSlices, against an API server that does not always behave."""

import threading

import pytest

from plugin.sim.objects import Refusal
from plugin.sim.sandbox import NODE_NAME

ALL = ("gpu-0", "gpu-1", "gpu-vfio-2")


def wipe(sandbox):
    for item in sandbox.slices():
        sandbox.api.objects.delete("resourceslices", item["metadata"]["name"])


def writes(sandbox):
    return [m for m, path in sandbox.api.requests if "slices" in path and m not in ("GET", "WATCH")]


def await_watch(sandbox, number):
    def watches():
        return sum(m == "WATCH" and "slices" in path for m, path in sandbox.api.requests)

    sandbox.wait_for(lambda: watches() >= number, f"watch {number}")


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1"])
def test_the_version_that_the_server_has_is_used(build, version):
    _, sandbox = build()
    sandbox.api.version = version
    sandbox.start()
    sandbox.wait_for_devices(*ALL)

    [item] = sandbox.slices()
    [owner] = item["metadata"]["ownerReferences"]
    assert item["apiVersion"] == f"resource.k8s.io/{version}"
    assert owner["uid"] == sandbox.api.objects.get("nodes", NODE_NAME)["metadata"]["uid"]
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes


def test_a_cluster_upgrade_that_drops_our_version_is_followed(build):
    _, sandbox = build()
    sandbox.api.version = "v1beta1"
    sandbox.start()
    sandbox.wait_for_devices(*ALL)

    sandbox.api.stop()
    sandbox.api.version = "v1"
    wipe(sandbox)
    sandbox.api.start()
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    sandbox.wait_for_devices(*ALL)


def test_case_32_slices_come_back_after_a_kubelet_restart(running):
    _, sandbox = running
    for _ in range(3):
        wipe(sandbox)
        assert sandbox.kubelet.register()
        sandbox.wait_for_devices(*ALL)
    assert writes(sandbox) == ["POST"] * 4


def test_an_edited_slice_is_put_right(running):
    _, sandbox = running
    name = sandbox.slices()[0]["metadata"]["name"]
    sandbox.api.objects.change("resourceslices", name, lambda item: item["spec"]["devices"].pop())
    sandbox.wait_for_devices(*ALL)


def test_a_predecessors_slice_is_replaced_and_other_slices_are_left_alone(build):
    _, sandbox = build()
    for name, node, driver in [
        ("old", NODE_NAME, "gpu.nvidia.com"),
        ("other-node", "elsewhere", "gpu.nvidia.com"),
        ("other-driver", NODE_NAME, "net.example"),
    ]:
        spec = {"nodeName": node, "driver": driver, "pool": {"name": node, "generation": 7}}
        sandbox.api.objects.create("resourceslices", {"metadata": {"name": name}, "spec": spec})
    sandbox.start()

    def generations():
        return {s["metadata"]["name"]: s["spec"]["pool"]["generation"] for s in sandbox.slices()}

    expected = {f"00000-gpu.nvidia.com-{NODE_NAME}": 8, "other-node": 7, "other-driver": 7}
    sandbox.wait_for(lambda: generations() == expected, "the hand-over")


def test_nothing_is_written_at_rest_or_by_a_restart(running):
    node, sandbox = running
    await_watch(sandbox, 1)
    sandbox.api.objects.compact()
    await_watch(sandbox, 2)
    sandbox.stop()
    sandbox.start()
    await_watch(sandbox, 3)
    sandbox.prepare(sandbox.allocate("job", "gpu-0"))

    node.rebind(node.addresses[1], None)  # A real change, to show that all before it was seen.
    sandbox.wait_for_devices("gpu-0", "gpu-vfio-2")
    assert writes(sandbox) == ["POST", "PUT"]


def test_an_api_server_that_is_down_at_start_or_later_is_outlasted(build):
    _, sandbox = build()
    sandbox.api.stop()
    sandbox.start()
    sandbox.wait_for(lambda: "cannot reach the API server" in sandbox.log, "the warning")
    sandbox.api.start()
    sandbox.wait_for_devices(*ALL)

    sandbox.api.stop()
    wipe(sandbox)
    sandbox.api.start()
    sandbox.wait_for_devices(*ALL)


@pytest.mark.parametrize("code", [429, 500, 410])
def test_passing_refusals_are_retried(running, code):
    _, sandbox = running
    refused = set()

    def refuse_once(method, path):
        if (method, path) not in refused and (code != 410 or method == "WATCH"):
            refused.add((method, path))
            raise Refusal(code, "not now")

    await_watch(sandbox, 1)
    sandbox.api.intercept = refuse_once
    sandbox.api.objects.compact()
    await_watch(sandbox, 2)
    wipe(sandbox)
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    sandbox.wait_for_devices(*ALL)


def test_a_slow_write_holds_up_no_claim_and_loses_no_change(running):
    node, sandbox = running
    released = threading.Event()
    sandbox.api.intercept = lambda method, _: method == "POST" and released.wait(60)
    wipe(sandbox)
    sandbox.wait_for(lambda: len(writes(sandbox)) == 2, "the write")

    node.rebind(node.addresses[1], None)
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    released.set()
    sandbox.wait_for_devices("gpu-0", "gpu-vfio-2")


def test_a_rotated_token_is_picked_up(running):
    _, sandbox = running
    sandbox.api.token = "second-token"
    sandbox.api.write_kubeconfig(sandbox.kubeconfig)
    wipe(sandbox)
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    sandbox.wait_for_devices(*ALL)
