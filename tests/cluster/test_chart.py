"""One helm install of the built image, through driver changes and upgrades."""

import json
import re
import time
from pathlib import Path

import pytest

from plugin.model import DRIVER_NAME
from plugin.sim.node import DRIVER_VERSION, h100s
from tests.cluster.daemon import DATA_DIR
from tests.cluster.driver_container import driver_container
from tests.cluster.helm import (
    CHART,
    another_release,
    condition,
    installed,
    wait_condition,
    wait_driver_versions,
)
from tests.cluster.kube import CommandFailed, run
from tests.cluster.manifests import (
    device_class,
    opaque,
    resource,
    resource_claim,
    sleeping_pod,
)
from tests.rigs.cluster.layout import DEBIAN_IMAGE
from tests.support.real_driver import smi_output
from tests.support.waiting import wait_for

GPUS = 2
NEXT_DRIVER = "580.105.08"
CDI_DIR = Path("/var/run/cdi")
GOOD = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig"}
BAD = GOOD | {"iommu": {"enableAPIDevise": True}}
REJECTED = "denied the request.*unknown field `enableAPIDevise`"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with driver_container(tmp_path_factory.mktemp("drivers"), h100s(GPUS)) as driver:
        yield driver


@pytest.fixture(scope="module")
def release(driver):
    """It is installed before the driver, which must not keep `helm --wait` waiting."""
    with installed(driver.node, {"webhook": {"enabled": True}}) as release:
        wait_condition(release.kube, "False", "DriverMissing")
        yield release


@pytest.fixture(autouse=True)
def ready(driver, release):
    if driver.version != DRIVER_VERSION:
        driver.stop()
        driver.start(DRIVER_VERSION)
    wait_driver_versions(release.kube, [DRIVER_VERSION] * GPUS)
    wait_condition(release.kube, "True", "Ready")


def start_gpu_pod(kube, name):
    """Return the minor of the GPU that it got through the chart's class."""
    claim = resource_claim(kube.resource_api, name, "gpu.nvidia.com")
    kube.apply(claim, sleeping_pod(name, claims=[name], image=DEBIAN_IMAGE))
    kube.wait_running(name)
    [result] = kube.get("resourceclaim", name)["status"]["allocation"]["devices"]["results"]
    return int(result["device"].removeprefix("gpu-"))


def assert_deletion_leaves_nothing(kube, pod):
    def files():
        return [*CDI_DIR.glob("*"), *DATA_DIR.glob("claims/*/*")]

    assert files()
    kube.delete("pod", pod)
    assert files() == []


def refusal(kube, manifest):
    """Why `kubectl apply` would fail; empty if it would not."""
    try:
        kube.kubectl("apply", "-f-", "--dry-run=server", stdin=json.dumps(manifest))
    except CommandFailed as error:
        return str(error).partition("\n")[2]
    return ""


def configured(kube, parameters, driver=DRIVER_NAME):
    """A claim, a template and a class that each carry those parameters."""
    api, config = kube.resource_api, [opaque(driver, parameters)]
    claim = resource_claim(api, "configured", "vfio.gpu.nvidia.com", config=config)
    template = resource(api, "ResourceClaimTemplate", "configured", {"spec": claim["spec"]})
    return claim, template, device_class(api, "configured", config=config)


def test_smoke_a_pod_runs_nvidia_smi_from_the_operators_driver_root(kube, release):
    minor = start_gpu_pod(kube, "work")

    assert kube.exec("work", "nvidia-smi") == smi_output(DRIVER_VERSION, minor)
    assert "nvidia_dra_requests_total{" in release.get("/metrics").data.decode()
    assert_deletion_leaves_nothing(kube, "work")
    assert "forbidden" not in release.log().lower()


def test_the_commands_answer_by_kubectl_exec(kube, release):
    def ask(command):
        pod = release.pod()["metadata"]["name"]
        return json.loads(release.kube.exec(pod, "gpu-dra", command, "-o", "json"))

    minor = start_gpu_pod(kube, "work")

    held = {gpu["minor"]: gpu["holders"] for gpu in ask("devices")["gpus"] if gpu["holders"]}
    assert held == {minor: [f"claim {kube.namespace}/work"]}
    assert [claim["pods"] for claim in ask("claims")["claims"]] == [["work"]]
    results = {finding["check"]: finding["status"] for finding in ask("doctor")["findings"]}
    assert {results[check] for check in ("CDI", "RBAC", "registration", "driver root")} == {"ok"}
    assert results["CDI hook"] == "warn"  # The tests' image is built without one.
    assert "GpusNotIsolated" not in release.problems()
    assert_deletion_leaves_nothing(kube, "work")


def test_case_13_case_18_the_driver_goes_and_another_comes_with_no_restart(kube, driver, release):
    container = release.container_id()
    start_gpu_pod(kube, "old")

    driver.stop()
    began = time.monotonic()
    wait_condition(kube, "False", "DriverMissing")
    wait_driver_versions(kube, [])
    print(f"the removal showed after {time.monotonic() - began:.1f} s")
    assert release.get("/readyz").status == 503
    kube.delete("pod", "old")

    driver.start(NEXT_DRIVER)
    began = time.monotonic()
    wait_driver_versions(kube, ["580.105.8"] * GPUS)
    wait_condition(kube, "True", "Ready")
    print(f"the replacement showed after {time.monotonic() - began:.1f} s")
    assert release.get("/readyz").status == 200

    minor = start_gpu_pod(kube, "new")
    assert kube.exec("new", "nvidia-smi") == smi_output(NEXT_DRIVER, minor)
    assert release.container_id() == container
    selector = f"--field-selector=involvedObject.kind=Node,involvedObject.name={kube.node}"
    assert "DriverMissing" in run("kubectl", "get", "events", "--namespace=default", selector)


def test_an_upgrade_leaves_a_running_pod_alone(kube, release, tmp_path):
    minor = start_gpu_pod(kube, "work")
    before, plugin = kube.get("pod", "work")["status"], release.container_id()
    slices = {item["metadata"]["uid"] for item in kube.slices()}
    certificate = release.kube.get("secret", "gpu-dra-webhook")["data"]
    run("helm", "package", CHART, "--version=99.0.0", f"--destination={tmp_path}")

    release.upgrade({"passthrough": "on-demand"}, tmp_path / "gpu-dra-99.0.0.tgz")

    assert release.container_id() != plugin
    assert kube.get("deviceclass", "vfio-on-demand.gpu.nvidia.com")
    wait_for(lambda: "registered with the kubelet" in release.log(), "the new plugin to register")
    wait_condition(kube, "True", "Ready")
    assert {item["metadata"]["uid"] for item in kube.slices()} == slices
    assert release.kube.get("secret", "gpu-dra-webhook")["data"] == certificate
    assert kube.get("pod", "work")["status"] == before
    assert kube.exec("work", "nvidia-smi") == smi_output(DRIVER_VERSION, minor)
    assert_deletion_leaves_nothing(kube, "work")


def test_case_33_kubectl_logs_picks_each_workloads_own_pod(driver, release):
    kube = release.kube
    values = {"webhook": {"enabled": True}, "deviceClasses": {"create": False}}
    with another_release(kube, "second", driver.node, values) as second:
        for each, prefix in ((release, "gpu-dra"), (second, "second-gpu-dra")):
            for kind, component in (("ds", "kubelet-plugin"), ("deploy", "webhook")):
                log = kube.kubectl("logs", f"{kind}/{prefix}-{component}", "--all-pods")
                pods = set(re.findall(r"^\[pod/(.*?)/", log, re.MULTILINE))
                assert pods == {each.pod(component)["metadata"]["name"]}
        assert "registered with the kubelet" not in second.log()
    assert condition(kube) == ("True", "Ready")


def test_case_34_only_the_charts_quota_gets_critical_pods_admitted(kube, release):
    pod = sleeping_pod("critical")
    for component in ("kubelet-plugin", "webhook"):
        pod["spec"]["priorityClassName"] = release.pod(component)["spec"]["priorityClassName"]
        assert "insufficient quota" in refusal(kube, pod)


def test_smoke_the_webhook_rejects_bad_configuration_of_ours_and_nothing_else(kube):
    for bad in configured(kube, BAD):
        assert re.search(REJECTED, refusal(kube, bad))
    for good in (*configured(kube, GOOD), *configured(kube, BAD, "other.example.com")):
        assert refusal(kube, good) == ""


def test_the_webhook_picks_up_a_renewed_certificate(release):
    kube = release.kube
    release.upgrade()  # Back from whatever another test installed, so that the next starts no pod.
    container = release.container_id("webhook")
    kube.delete("secret", "gpu-dra-webhook")
    release.upgrade()
    claim, *_ = configured(kube, BAD)

    def answers():
        release.refresh_files("webhook")
        return re.search(REJECTED, refusal(kube, claim))

    wait_for(answers, "the webhook to serve the new CA's certificate", timeout=120)
    assert release.container_id("webhook") == container


def test_smoke_a_pod_may_write_only_for_its_own_node(kube, release):
    api, write = kube.resource_api, release.writer()
    slices = f"/apis/resource.k8s.io/{api}/resourceslices"
    events = "/api/v1/namespaces/default/events"
    status = {"status": {"conditions": [{"type": "GPUPluginReady", "status": "False"}]}}

    def slice_on(node, driver=DRIVER_NAME):
        place = {"nodeName": node} if node else {"allNodes": True}
        pool = {"name": "pool", "generation": 1, "resourceSliceCount": 1}
        return resource(api, "ResourceSlice", "offered", {"driver": driver, "pool": pool, **place})

    def event_about(name, kind="Node"):
        return {"metadata": {"name": "reported"}, "involvedObject": {"kind": kind, "name": name}}

    assert write("POST", slices, slice_on(kube.node)) == "allowed"
    assert write("POST", events, event_about(kube.node)) == "allowed"
    assert write("PATCH", f"/api/v1/nodes/{kube.node}/status", status) == "allowed"

    kube.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    kube.apply(slice_on("other"))
    for request in (
        ("POST", slices, slice_on("other")),
        ("POST", slices, slice_on(None)),
        ("POST", slices, slice_on(kube.node, "other.example.com")),
        ("PUT", f"{slices}/offered", kube.get("resourceslice", "offered")),
        ("DELETE", f"{slices}/offered"),
        ("POST", events, event_about("other")),
        ("POST", events, event_about(kube.node, "PersistentVolume")),
        ("PATCH", "/api/v1/nodes/other/status", status),
    ):
        assert f"a pod on {kube.node} may write only" in write(*request)
    unbound = release.writer(bound=False)
    assert "only with the token of a pod" in unbound("POST", slices, slice_on(kube.node))


def test_smoke_a_pod_may_run_only_its_own_nodes_mps_daemons(kube, release):
    write, path = release.writer(), "/apis/apps/v1/namespaces/{}/deployments"
    ours = path.format(release.kube.namespace)
    container = {"name": "mps", "image": DEBIAN_IMAGE}

    def daemon(name="mps-control-daemon-a", app="gpu-dra-mps", **changes):
        labels = {"app.kubernetes.io/name": app}
        pod = {"nodeName": kube.node, "serviceAccountName": "gpu-dra-kubelet-plugin"}
        pod |= {"containers": [container], **changes}
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name},
            "spec": spec,
        }

    assert write("POST", ours, daemon()) == "allowed"
    assert "cannot create resource" in write("POST", path.format(kube.namespace), daemon())
    release.kube.apply(daemon("mps-control-daemon-b", nodeName="other"))
    for request in (
        ("POST", ours, daemon(nodeName="other")),
        ("POST", ours, daemon(nodeName=None)),
        ("POST", ours, daemon("other")),
        ("POST", ours, daemon(app="gpu-dra")),
        ("DELETE", f"{ours}/mps-control-daemon-b"),
        ("DELETE", f"{ours}/gpu-dra-webhook"),
    ):
        assert f"a pod on {kube.node} may write only the MPS daemons" in write(*request)
    secret = {"name": "gpu-dra-webhook"}
    key = {"name": "KEY", "valueFrom": {"secretKeyRef": secret | {"key": "tls.key"}}}
    for changes in (
        {"serviceAccountName": "default"},
        {"imagePullSecrets": [secret]},
        {"volumes": [{"name": "tls", "secret": {"secretName": secret["name"]}}]},
        {"containers": [container | {"envFrom": [{"secretRef": secret}]}]},
        {"containers": [container | {"env": [key]}]},
        {"initContainers": [container | {"name": "first"}]},
    ):
        assert "an MPS daemon may have only" in write("POST", ours, daemon(**changes))


def test_the_image_has_the_tools_that_are_run_in_it_and_none_that_build(release):
    def inside(script):
        return release.kube.exec(release.pod()["metadata"]["name"], "bash", "-c", script).split()

    needed = ["sh", "cat", "chroot", "grep", "lsmod", "mount", "tee"]
    found = inside(f"type -P {' '.join(needed)} cc gcc make pip pip3; true")
    assert [Path(path).name for path in found] == needed
    assert "libudev.so.1" in inside("ldconfig -p")
    assert inside("grep -c ^10de /usr/share/misc/pci.ids") == ["1"]
    # The daemon has run here, and would have written any bytecode that the image lacks.
    assert inside("find /opt/gpu-dra -name '*.pyc' -newer /etc/hostname") == []
    assert inside("python3 -c 'import plugin; print(plugin.__name__)'") == ["plugin"]
