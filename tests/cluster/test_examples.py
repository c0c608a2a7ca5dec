"""The examples that need no roles, all at once, on the node of `gpu-dra demo --serve`."""

import json
import re

import pytest
import yaml

from tests.cluster.daemon import running
from tests.cluster.examples import FEATURES, FOLDER, example
from tests.cluster.kube import temporary_namespace
from tests.cluster.manifests import listed, sleeping_pod
from tests.support.waiting import wait_for

PLAIN = {path.stem for path in FOLDER.glob("*.yaml")} - FEATURES - {"device-classes"}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    """A namespace in which every example's pod has ended."""
    serve = ("demo", "--serve", tmp_path_factory.mktemp("served"), "--passthrough=on-demand")
    with running("gpu-dra", *serve, environment={}), temporary_namespace() as kube:
        if kube.resource_api != "v1":
            pytest.skip("the examples need resource.k8s.io/v1")
        # Classes go first, or the scheduler pauses. A switch goes last, as others would see it.
        for wave in (["device-classes", *sorted(PLAIN - {"on-demand"})], ["on-demand"]):
            kube.apply(listed([item for name in wave for item in example(kube, name)]))
            wait_for(
                lambda: set(phases(kube).values()) <= {"Succeeded", "Failed"}, "the pods to end"
            )
        yield kube


def phases(kube):
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in kube.get("pods")}


def gpus_seen(kube, pod):
    """The GPU nodes that the pod's containers list, one after the other."""
    return re.findall(r"/dev/nvidia\d+", kube.logs(pod))


def test_each_example_runs_a_pod_of_its_own_name(kube):
    assert phases(kube).items() >= dict.fromkeys(PLAIN, "Succeeded").items()


@pytest.mark.parametrize("pod", ["one-gpu", "selected-gpu"])
def test_a_claim_for_one_gpu_gets_one(kube, pod):
    assert len(gpus_seen(kube, pod)) == 1


def test_two_containers_share_a_claims_gpu(kube):
    first, second = gpus_seen(kube, "shared-claim")
    assert first == second


def test_admin_access_sees_every_gpu(kube):
    assert gpus_seen(kube, "admin-access") == [f"/dev/nvidia{minor}" for minor in range(7)]


def test_passthrough_gets_the_gpus_group_and_the_vfio_api(kube):
    assert kube.logs("passthrough").split() == ["27", "vfio"]


def test_an_on_demand_pod_gets_a_switched_gpus_group(kube):
    group, api = kube.logs("on-demand").split()
    assert (20 <= int(group) < 27, api) == (True, "vfio")


def test_the_kubevirt_example_gives_a_launcher_the_file_that_kubevirt_reads(kube):
    template, vm = yaml.safe_load_all((FOLDER / "kubevirt/vm.yaml").read_text())
    spec = vm["spec"]["template"]["spec"]
    [gpu] = spec["domain"]["devices"]["gpus"]
    launcher = sleeping_pod("launcher", claims=[gpu["claimName"]])
    launcher["spec"]["resourceClaims"] = spec["resourceClaims"]
    kube.apply(template, launcher)
    kube.wait_running("launcher")

    folder = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates"
    path = f"{folder}/{gpu['claimName']}/{gpu['requestName']}/gpu.nvidia.com-metadata.json"
    [device] = json.loads(kube.exec("launcher", "cat", path))["requests"][0]["devices"]
    assert device["attributes"]["resource.kubernetes.io/pciBusID"] == {"string": "0000:ca:00.0"}
