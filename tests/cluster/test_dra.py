"""Pods get their GPUs from the daemon, through a real scheduler, kubelet and container runtime."""

import json
import shutil
import time

import pytest

from plugin.sim.node import DRIVER_ROOT, DRIVER_VERSION
from tests.cluster.daemon import cdi_specs, leftovers, wait_published
from tests.cluster.gpu_node import OUR_MOUNT, operator_node, plugin_on, start_gpu_pods
from tests.cluster.kube import run
from tests.rigs.cluster.layout import DEBIAN_IMAGE, REDHAT_IMAGE
from tests.support.real_driver import smi_output
from tests.support.waiting import wait_for

BOTH_FAMILIES = {"debian": DEBIAN_IMAGE, "redhat": REDHAT_IMAGE}
LONGER_THAN_A_RESCAN = 3


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with operator_node(tmp_path_factory.mktemp("node"), gpus=3) as node:
        yield node


@pytest.fixture(scope="module")
def daemon(node):
    with plugin_on(node) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def all_gpus_on_offer(kube, node, daemon):
    wait_published(kube, node)
    yield
    daemon.assert_running()


def assert_each_has_only_its_own_gpu(kube, minors):
    assert len(set(minors.values())) == len(minors)
    numbers = ("stat", "-c", "%F %t:%T")
    for pod, minor in minors.items():
        assert kube.exec(pod, "nvidia-smi") == smi_output(DRIVER_VERSION, minor)
        nodes = (f"/dev/nvidia{minor}", "/dev/nvidiactl", "/dev/nvidia-uvm")
        on_host = run(*numbers, *(DRIVER_ROOT + path for path in nodes))
        assert kube.exec(pod, *numbers, *nodes) == on_host


def assert_deletion_leaves_nothing(kube, pods):
    assert leftovers()
    kube.delete("pods", *pods)
    assert leftovers() == []


def test_smoke_two_pods_each_get_their_own_gpu(kube):
    minors = start_gpu_pods(kube, BOTH_FAMILIES)

    assert_each_has_only_its_own_gpu(kube, minors)
    assert_deletion_leaves_nothing(kube, minors)


@pytest.mark.skipif(bool(shutil.which("nvidia-cdi-hook")), reason="this machine has the hook")
def test_the_driver_reaches_both_families_of_image_from_the_hosts_path_with_no_hook(kube):
    minors = start_gpu_pods(kube, BOTH_FAMILIES)

    for pod, library_path in {"debian": "unset", "redhat": "/opt/app/lib"}.items():
        assert kube.exec(pod, "nvidia-smi") == smi_output(DRIVER_VERSION, minors[pod])
        assert kube.exec(pod, "sh", "-c", "echo ${LD_LIBRARY_PATH-unset}").strip() == library_path
    specs = cdi_specs()
    assert len(specs) == 2
    for spec in specs:
        assert OUR_MOUNT not in json.dumps(spec)
        for edits in (part["containerEdits"] for part in (spec, *spec["devices"])):
            assert "hooks" not in edits
            for entry in edits.get("mounts", []) + edits["deviceNodes"]:
                assert entry["hostPath"].startswith(f"{DRIVER_ROOT}/")


def test_a_kubelet_restart_changes_nothing(kube, node, daemon):
    minors = start_gpu_pods(kube, BOTH_FAMILIES)

    def containers():
        statuses = (kube.wait_running(pod)["status"]["containerStatuses"] for pod in BOTH_FAMILIES)
        return [status["containerID"] for [status] in statuses]

    def slice_uids():
        return {item["metadata"]["uid"] for item in kube.slices()}

    containers_before, slices_before = containers(), slice_uids()
    registrations = daemon.log.count("registered with the kubelet")

    kube.restart("kubelet")

    daemon.wait_for_log("registered with the kubelet", times=registrations + 1)
    wait_for(lambda: slice_uids().isdisjoint(slices_before), "the kubelet to wipe the slices")
    wait_published(kube, node)
    minors |= start_gpu_pods(kube, {"newcomer": DEBIAN_IMAGE})
    assert containers() == containers_before
    assert_each_has_only_its_own_gpu(kube, minors)
    assert_deletion_leaves_nothing(kube, minors)


@pytest.mark.parametrize(
    "damage",
    [
        ["delete"],
        ["patch", "--type=json", '--patch=[{"op": "remove", "path": "/spec/devices/0"}]'],
    ],
    ids=["deleted", "edited"],
)
def test_a_slice_is_restored_and_then_left_alone(kube, node, damage):
    [original] = kube.slices()

    kube.kubectl(*damage, "resourceslice", original["metadata"]["name"])

    wait_published(kube, node)
    [restored] = kube.slices()
    assert restored["metadata"]["resourceVersion"] != original["metadata"]["resourceVersion"]
    assert restored["spec"]["devices"] == original["spec"]["devices"]
    time.sleep(LONGER_THAN_A_RESCAN)
    assert kube.slices() == [restored]


def test_a_change_while_the_api_server_is_down_is_published_once_it_is_back(kube, node, daemon):
    failures = daemon.log.count("cannot publish ResourceSlices")
    kube.stop("apiserver")
    daemon.wait_for_log("cannot publish ResourceSlices", times=failures + 1)
    node.rebind(node.addresses[0], None)
    try:
        kube.start("apiserver")

        wait_published(kube, node)
        kube.restart("scheduler")  # Or it may go by the old slice until its watch is back.
        minors = start_gpu_pods(kube, BOTH_FAMILIES)
        assert sorted(minors.values()) == [1, 2]
        assert_each_has_only_its_own_gpu(kube, minors)
    finally:
        node.rebind(node.addresses[0], "nvidia")
