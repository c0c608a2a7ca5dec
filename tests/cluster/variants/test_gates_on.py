"""Every feature on one node at once, through the chart. The tests are one story, told in order."""

import time
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from plugin.sim.hardware import SimInstance
from plugin.sim.mig import show_in_proc
from plugin.sim.node import h100s
from tests.cluster.daemon import DATA_DIR, published
from tests.cluster.examples import FEATURES, example
from tests.cluster.faults import reset
from tests.cluster.helm import installed_in_simulator, wait_condition
from tests.cluster.kube import run, temporary_namespace
from tests.cluster.manifests import at_address, listed, resource_claim, sleeping_pod
from tests.support.tiers import require
from tests.support.waiting import wait_for

GPU, FATAL_XID = "nvidia.com/gpu", 48


class Uses(NamedTuple):
    """What each GPU is for, in the order of addresses and minors."""

    shares_by_count: str  # First, to show that it blocks no other GPU once it is full.
    one_gpu: str
    mig_dynamic: str
    mig_static: str
    mps: str
    time_slicing: str
    shares_by_memory: str
    on_demand: str
    idle: str
    linked: str
    peer: str
    device_plugin: str
    spare: str
    passthrough: str


GPUS = h100s(len(Uses._fields), prebound=[Uses._fields.index("passthrough")])
AT = Uses(*(gpu.address for gpu in GPUS))
ROLES = [
    {"select": AT.mig_dynamic, "mig": "dynamic"},
    {"select": [AT.shares_by_count, AT.mig_static], "shares": 2},
    {"select": AT.shares_by_memory, "shares": "memory"},
    {"select": AT.on_demand, "passthrough": "on-demand"},
    {"select": AT.device_plugin, "api": "device-plugin"},
    {"select": AT.spare, "mig": "dynamic", "shares": 2},
]
VALUES = {"nodeConfig": {"gpus": ROLES}, "imagePullSecrets": [{"name": "registry"}]}


def hardware(node):
    kernel, gpus = node.kernel, node.hardware.read().gpus
    return {
        address: (
            replace(gpu, powered_at=0),
            kernel.driver_of(address),
            kernel.override_of(address),
        )
        for address, gpu in gpus.items()
    }


@pytest.fixture(scope="module")
def install():
    gates = run("kubectl", "get", "--raw=/metrics")
    on = 'name="DRAPartitionableDevices",stage="ALPHA"} 1' in gates
    require(on, "needs a cluster with DRA's alpha gates on: run `make test-cluster`")
    gpus = dict(zip(AT, GPUS, strict=True))
    gpus[AT.linked].nvlinks, gpus[AT.peer].nvlinks = {AT.peer: 12}, {AT.linked: 12}
    gpus[AT.spare].persistence = "kernel"
    static = gpus[AT.mig_static]
    static.mig_enabled, static.instances = True, [SimInstance(1, "1g.10gb", 0, compute_slices=1)]
    with installed_in_simulator(GPUS, VALUES) as (node, release):
        show_in_proc(node.hardware, static)
        yield node, release, hardware(node)


@pytest.fixture(scope="module")
def node(install):
    return install[0]


@pytest.fixture(scope="module")
def release(install):
    return install[1]


@pytest.fixture(scope="module")
def kube(release):
    """A namespace in which the pods of all these examples are running."""
    with temporary_namespace() as kube:
        wanted = set(AT) - {AT.device_plugin}
        wait_for(lambda: set(published(kube).values()) == wanted, "all GPUs to be published")
        wait_for(lambda: kube.allocatable(GPU) == 1, GPU)
        manifests = example(kube, "nvlink", on=[AT.idle, AT.linked, AT.peer], stay=True)
        for name in sorted(FEATURES - {"nvlink"} | {"one-gpu", "passthrough", "on-demand"}):
            manifests += example(kube, name, on=[getattr(AT, name.replace("-", "_"))], stay=True)
        pods = [item for item in manifests if item["kind"] == "Pod"]
        kube.apply(listed([item for item in manifests if item not in pods]))
        # One at a time: the scheduler can count a share twice while it writes the allocation,
        # and then leaves the next pod Pending for minutes. See "Shares" in docs/sharing.md.
        for pod in pods:
            kube.apply(pod)
            kube.wait_scheduled(pod["metadata"]["name"])
        for pod in pods:
            kube.wait_running(pod["metadata"]["name"], timeout=120)
        yield kube


def start(kube, name, address, device_class="gpu.nvidia.com", *selectors):
    claim = resource_claim("v1", name, device_class, selectors=[at_address(address), *selectors])
    kube.apply(listed([claim, sleeping_pod(name, claims=[name])]))


def another(kube, name):
    """Start one more of an example's pods, and return its name."""
    pod = example(kube, name, stay=True)[-1]
    pod["metadata"]["name"] = f"{name}-extra"
    kube.apply(pod)
    return f"{name}-extra"


def assert_no_room_for_another(kube, name):
    pod = another(kube, name)
    assert "cannot allocate all claims" in kube.wait_unschedulable(pod)
    kube.delete("pod", pod)


def assert_sees(kube, node, pod, *addresses):
    seen = kube.exec(pod, "sh", "-c", "echo /dev/nvidia[0-9]*").split()
    assert set(seen) == {f"/dev/nvidia{node.minor_of(address)}" for address in addresses}


def capabilities(kube, pod):
    return set(kube.exec(pod, "ls", "/dev/nvidia-caps").split())


def test_whole_gpus_and_vms_get_their_own(kube, node):
    assert_sees(kube, node, "one-gpu", AT.one_gpu)
    assert_sees(kube, node, "device-plugin", AT.device_plugin)
    assert_sees(kube, node, "nvlink", AT.linked, AT.peer)
    for pod, address in {"passthrough": AT.passthrough, "on-demand": AT.on_demand}.items():
        assert kube.logs(pod).split() == [node.kernel.group_of(address), "vfio"]
        assert node.kernel.driver_of(address) == "vfio-pci"


def test_two_partitions_are_made_and_nothing_that_overlaps_is_scheduled(kube, node):
    instances = node.hardware.read().gpus[AT.mig_dynamic].instances
    assert sorted((i.profile, i.start) for i in instances) == [("3g.40gb", 0), ("3g.40gb", 4)]
    first, second = (capabilities(kube, f"mig-dynamic-{n}") for n in (1, 2))
    assert (len(first), len(second), first & second) == (2, 2, set())

    start(kube, "third", AT.mig_dynamic, "mig.nvidia.com")
    start(kube, "whole", AT.mig_dynamic)
    for pod in ("third", "whole"):
        assert "cannot allocate all claims" in kube.wait_unschedulable(pod)
    kube.delete("pods", "third", "whole")


def test_claims_share_a_gpu_or_a_mig_device_until_it_is_used_up(kube, node):
    for name, address in {"count": AT.shares_by_count, "memory": AT.shares_by_memory}.items():
        for n in (1, 2):
            assert_sees(kube, node, f"shares-by-{name}-{n}", address)
        assert_no_room_for_another(kube, f"shares-by-{name}")

    kube.wait_running(second := another(kube, "mig-static"))
    assert capabilities(kube, second) == capabilities(kube, "mig-static")
    assert node.hardware.read().gpus[AT.time_slicing].time_slice == 3


def test_case_34_the_mps_pod_is_admitted_and_outlives_the_plugins(kube, node, release):
    def daemon():
        [pod] = (p for p in release.kube.get("pods") if p["metadata"]["name"].startswith("mps-"))
        [log] = DATA_DIR.glob("mps/*/log/control.log")
        return pod["spec"], pod["status"]["containerStatuses"][0]["containerID"], log.read_text()

    spec, _, commands = before = daemon()
    plugin, gpu = release.pod()["spec"], node.hardware.read().gpus[AT.mps]
    for field in ("serviceAccountName", "priorityClassName", "imagePullSecrets"):
        assert spec[field] == plugin[field]
    assert spec["containers"][0]["image"] == plugin["containers"][0]["image"]
    started, threads, memory = commands.splitlines()
    assert gpu.uuid in started
    assert (threads.split()[-1], memory.split()[-1]) == ("50", "10240M")
    assert gpu.compute_mode == 3
    in_use = hardware(node)

    release.replace_pod()
    release.kube.wait_running(release.pod()["metadata"]["name"])
    wait_for(lambda: "registered with the kubelet" in release.log(), "the new plugin to register")
    wait_condition(kube, "True", "Ready")

    assert (daemon(), hardware(node)) == (before, in_use)
    kube.exec("mps", "sh", "-c", "test -S $CUDA_MPS_PIPE_DIRECTORY/control")


def test_b8_a_quota_that_refuses_the_mps_pod_is_named_in_the_workloads_events(node, release):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "no-more-pods"}}
    release.kube.apply(quota | {"spec": {"hard": {"pods": "1"}}})
    try:
        wait_for(lambda: release.kube.get("quota", "no-more-pods")["status"], "the quota's use")
        with temporary_namespace() as kube:
            kube.apply(listed(example(kube, "mps", on=[AT.idle], stay=True)))
            wait_for(lambda: "exceeded quota: no-more-pods" in kube.events("mps"), "the error")
            wait_for(lambda: node.hardware.read().gpus[AT.idle].compute_mode == 0, "the undo")
    finally:
        release.kube.delete("quota", "no-more-pods")


def test_a_fatal_xid_keeps_pods_off_that_gpu_alone_until_a_reset(kube, node, release):
    def tainted():
        devices = (d for item in kube.slices() for d in item["spec"].get("devices", []))
        return {d["name"] for d in devices if d.get("taints")}

    def assert_nothing_is_written():
        before = kube.slices()
        time.sleep(3)  # Longer than a rescan.
        assert kube.slices() == before
        assert "changed ResourceSlice" not in release.log()

    # The spare one has counters and shares, on MIG devices too.
    names = {name for name, address in published(kube).items() if address == AT.spare}
    node.kernel.log_xid(AT.spare, FATAL_XID)
    wait_for(lambda: tainted() == names, "taints on that GPU's devices alone")
    start(kube, "waits", AT.spare)
    start(kube, "watched", AT.idle)
    assert "cannot allocate all claims" in kube.wait_unschedulable("waits")
    kube.wait_running("watched")
    assert_nothing_is_written()

    reset(node, AT.spare)
    kube.wait_running("waits")
    assert tainted() == set()
    assert_nothing_is_written()


def test_a_fault_reaches_the_status_of_the_pod_that_has_the_gpu(kube, node):
    def health():
        [status] = kube.get("pod", "watched")["status"]["containerStatuses"]
        claims = status.get("allocatedResourcesStatus", [])
        return [device["health"] for claim in claims for device in claim.get("resources", [])]

    wait_for(lambda: health() == ["Healthy"], "the GPU to show as healthy")
    node.kernel.log_xid(AT.idle, FATAL_XID)
    wait_for(lambda: health() == ["Unhealthy"], "the GPU to show as unhealthy")


def test_new_roles_need_no_restart_and_a_gpu_in_use_changes_sides_last(kube, release):
    container = release.container_id()
    kube.delete("pod", "waits")
    roles = [
        {"select": AT.device_plugin, "api": "dra"},
        {"select": AT.spare, "api": "device-plugin", "mig": "static", "shares": "disabled"},
    ]

    release.upgrade({"nodeConfig": {"gpus": roles}})
    release.refresh_files()

    wait_for(lambda: AT.spare not in published(kube).values(), "the idle GPU to leave DRA", 120)
    wait_for(lambda: kube.allocatable(GPU) == 2, f"two {GPU}")
    assert f"({AT.device_plugin}) keeps its role until it is free" in release.problems()
    assert AT.device_plugin not in published(kube).values()
    kube.delete("pod", "device-plugin")
    wait_for(lambda: AT.device_plugin in published(kube).values(), "the freed GPU to join DRA")
    assert release.container_id() == container


def test_with_the_pods_gone_the_hardware_is_as_it_was(kube, install):
    node, release, at_start = install
    assert hardware(node) != at_start

    kube.kubectl("delete", "pods", "--all", "--timeout=150s")

    assert hardware(node) == at_start
    assert release.kube.get("deployments") == []
    assert [*DATA_DIR.glob("claims/*/*"), *DATA_DIR.glob("mps/*")] == []
    release.assert_no_crash()


def test_a_node_that_two_groups_select_gets_one_pod(release):
    linux = {"nodeSelector": {"kubernetes.io/os": "linux"}, "gpus": []}
    release.upgrade({"nodeGroups": [{"name": "first", **linux}, {"name": "second", **linux}]})

    def owners():
        return [pod["metadata"]["generateName"] for pod in release.kube.get("pods")]

    wait_for(lambda: owners() == ["gpu-dra-kubelet-plugin-first-"], "only the first group's pod")
