"""The chart in device-plugin mode, on a cluster that has no resource.k8s.io."""

from pathlib import Path

import pytest

from plugin.kubelet.pod_resources import PodResources
from plugin.sim.node import DRIVER_VERSION, h100s
from tests.cluster.driver_container import driver_container
from tests.cluster.helm import installed
from tests.cluster.kube import Kube
from tests.cluster.manifests import sleeping_pod
from tests.rigs.cluster.layout import DEBIAN_IMAGE
from tests.support.real_driver import smi_output
from tests.support.tiers import require
from tests.support.waiting import wait_for

GPU, GPUS = "nvidia.com/gpu", 3
KUBELET = PodResources(Path("/var/lib/kubelet/pod-resources/kubelet.sock"))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    require(not Kube("default").has_dra, "needs a cluster with no DRA: run `make test-cluster`")
    with driver_container(tmp_path_factory.mktemp("drivers"), h100s(GPUS)) as driver:
        yield driver


@pytest.fixture(scope="module")
def release(driver):
    """It is installed before the driver, which must not keep `helm --wait` waiting."""
    with installed(driver.node, {"api": "device-plugin"}) as release:
        assert release.get("/readyz").status == 503
        driver.start(DRIVER_VERSION)
        yield release


def wait_advertised(kube, count):
    wait_for(lambda: kube.allocatable(GPU) == count, f"the Node to have {count} {GPU}")


def test_case_32_each_pod_has_just_its_gpu_also_after_a_kubelet_restart(kube, driver, release):
    gpus, container = driver.node.hardware.read().gpus, release.container_id()
    minors = {gpu.uuid: driver.node.minor_of(address) for address, gpu in gpus.items()}

    def start(name, count):
        kube.apply(sleeping_pod(name, image=DEBIAN_IMAGE, limits={GPU: count}))

    def assert_all_holds(*pods):
        wait_advertised(kube, GPUS)
        start(pods[-1], 1)
        kube.wait_running(pods[-1])
        start(greedy := f"after-{pods[-1]}", GPUS - len(pods) + 1)
        assert f"Insufficient {GPU}" in kube.wait_unschedulable(greedy)
        assert KUBELET.served_resources() == {GPU}
        granted = {holder: minors[uuid] for uuid, [holder] in KUBELET.device_holders().items()}
        for pod in pods:
            minor = granted[f"{kube.namespace}/{pod}"]
            assert kube.exec(pod, "nvidia-smi") == smi_output(DRIVER_VERSION, minor)

    assert_all_holds("first")
    kube.restart("kubelet")
    wait_for(KUBELET.served_resources, "the kubelet to list the GPUs again")
    assert_all_holds("first", "second")
    assert release.container_id() == container


def test_a_new_pod_takes_over_and_follows_its_file_with_no_restart(kube, release):
    release.replace_pod()
    uid = release.kube.wait_running(release.pod()["metadata"]["name"])["metadata"]["uid"]
    wait_for(lambda: f"registered {GPU}" in release.log(), "the new plugin to register")
    sharing = {"timeSlicing": {"resources": [{"name": GPU, "replicas": 2}]}}

    release.upgrade({"devicePluginConfig": {"sharing": sharing}})
    release.refresh_files()

    wait_advertised(kube, GPUS * 2)
    assert release.pod()["metadata"]["uid"] == uid
    release.assert_no_crash()


def test_with_fail_on_init_error_a_driverless_pod_crashes_and_says_why(driver, release):
    driver.stop()
    release.upgrade({"failOnInitError": True})
    release.replace_pod()

    with pytest.raises(AssertionError, match=r"(?s)crashed.*FAIL_ON_INIT_ERROR=false"):
        wait_for(release.assert_no_crash, "a crash")
