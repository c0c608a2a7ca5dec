"""The chart, installed with helm on the test cluster."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import urllib3

from plugin.model import DRIVER_NAME
from plugin.sim.hardware import SimGpu
from plugin.sim.node import SimNode
from tests.cluster.daemon import DATA_DIR
from tests.cluster.driver_container import SIMULATOR, pod_environment
from tests.cluster.kube import Kube, run, temporary_namespace
from tests.cluster.manifests import Object
from tests.rigs.cluster.layout import API_IP, PKI, PRODUCT_IMAGE, REPOSITORY
from tests.support.tiers import require
from tests.support.waiting import wait_for

CHART = REPOSITORY / "chart"


class Release:
    def __init__(self, kube: Kube, name: str, values: Object) -> None:
        self.kube = kube
        self.name = name
        self._values = values

    def upgrade(self, changes: Object | None = None, chart: Path = CHART) -> None:
        """Install or upgrade, and wait. `changes` to the first values last until the next call."""
        with tempfile.NamedTemporaryFile("w") as values:
            print(json.dumps(merged(self._values, changes or {})), file=values, flush=True)
            argv = self._helm("upgrade", self.name, chart, "--install", f"--values={values.name}")
            with subprocess.Popen(argv, stdout=DEVNULL, stderr=PIPE, text=True) as helm:
                try:
                    while helm.poll() is None:
                        with suppress(subprocess.TimeoutExpired):
                            helm.wait(2)
                        self.assert_no_crash()
                finally:
                    helm.terminate()
                assert not helm.wait(), helm.stderr.read() + self.kube.kubectl("get", "events")

    def assert_no_crash(self) -> None:
        for pod in self._pods():
            name = pod["metadata"]["name"]
            for status in pod["status"].get("containerStatuses", []):
                ended = status["state"].get("terminated") or status["lastState"].get("terminated")
                if ended:  # Its message is the end of the log.
                    raise AssertionError(f"pod {name} crashed:\n{ended.get('message', ended)}")

    def refresh_files(self, component: str = "kubelet-plugin") -> None:
        """A change to the pod has the kubelet do so now, not within a minute."""
        pod = self.pod(component)["metadata"]["name"]
        self.kube.kubectl("annotate", "pod", pod, f"refresh={time.time()}", "--overwrite")

    def replace_pod(self) -> None:
        self.kube.delete("pod", self.pod()["metadata"]["name"])
        wait_for(self._pods, "a new plugin pod")

    def get(self, path: str) -> urllib3.BaseHTTPResponse:
        return urllib3.request("GET", f"http://{self.pod()['status']['podIP']}:8080{path}")

    def problems(self) -> str:
        return self.get("/readyz").data.decode()

    def writer(self, *, bound: bool = True) -> Callable[..., str]:
        """Makes dry runs with the token of the plugin's pod, or with one that is of no pod."""
        pod = "--bound-object-kind=Pod", f"--bound-object-name={self.pod()['metadata']['name']}"
        token = self.kube.kubectl("create", "token", "gpu-dra-kubelet-plugin", *pod * bound)

        def write(method: str, path: str, body: Object | None = None) -> str:
            form = "strategic-merge-patch+json" if method == "PATCH" else "json"
            headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{form}"}
            with urllib3.PoolManager(ca_certs=PKI / "ca.crt", headers=headers) as client:
                answer = client.request(method, f"https://{API_IP}{path}?dryRun=All", json=body)
            return "allowed" if answer.status < 300 else answer.json()["message"]

        return write

    def uninstall(self) -> None:
        print(self.kube.kubectl("logs", self._selector(), "--tail=-1", "--prefix", check=False))
        run(*self._helm("uninstall", self.name, "--ignore-not-found", "--cascade=foreground"))

    def pod(self, component: str = "kubelet-plugin") -> Object:
        [pod] = self._pods(f",app.kubernetes.io/component={component}")
        return pod

    def container_id(self, component: str = "kubelet-plugin") -> str:
        """Differs after a restart or a new pod."""
        return self.pod(component)["status"]["containerStatuses"][0]["containerID"]

    def log(self, component: str = "kubelet-plugin") -> str:
        return self.kube.logs(self.pod(component)["metadata"]["name"])

    def _pods(self, narrower: str = "") -> list[Object]:
        found = self.kube.kubectl("get", "pods", self._selector() + narrower, "--output=json")
        return [p for p in json.loads(found)["items"] if "deletionTimestamp" not in p["metadata"]]

    def _selector(self) -> str:
        return f"--selector=app.kubernetes.io/instance={self.name}"

    def _helm(self, *args: str | Path) -> list[str | Path]:
        return ["helm", *args, f"--namespace={self.kube.namespace}", "--wait", "--timeout=150s"]


@contextmanager
def installed(node: SimNode, values: Object | None = None) -> Iterator[Release]:
    """The release `gpu-dra`, in a namespace of its own, serving a `driver_container`'s node."""
    with plugin_namespace() as kube, another_release(kube, "gpu-dra", node, values) as release:
        yield release


@contextmanager
def installed_in_simulator(gpus: list[SimGpu], values: Object) -> Iterator[tuple[SimNode, Release]]:
    """The plugin's pod takes the simulated node for its host, /proc and /dev/kmsg included."""
    node = SimNode.build(SIMULATOR, gpus, real_nodes=True)
    variables = node.environment | {
        "PATH": f"{SIMULATOR}/sim/bin:/opt/gpu-dra/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "GPU_DRA_SIM_PYTHON": "/opt/gpu-dra/bin/python3",
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    more = [variable for variable in env if variable not in pod_environment(node)]
    values = merged({"kubeletPlugin": {"containers": {"gpus": {"env": more}}}}, values)
    try:
        with installed(node, values) as release:
            yield node, release
    finally:
        shutil.rmtree(SIMULATOR)


@contextmanager
def another_release(
    kube: Kube, name: str, node: SimNode, values: Object | None = None
) -> Iterator[Release]:
    repository, tag = PRODUCT_IMAGE.split(":")
    ours = {
        "image": {"repository": repository, "tag": tag},
        "kubeletPlugin": {"containers": {"gpus": {"env": pod_environment(node)}}},
    }
    release = Release(kube, name, merged(ours, values or {}))
    try:
        release.upgrade()
        yield release
    finally:
        release.uninstall()


@contextmanager
def plugin_namespace() -> Iterator[Kube]:
    """A place for the plugin's pod. Afterwards the node is as if that had never run."""
    built = PRODUCT_IMAGE in run("ctr", "images", "list", "--quiet").split()
    require(built, "needs the product's image: start the cluster with --build-image")
    try:
        with temporary_namespace() as kube:
            kube.kubectl("label", "node", kube.node, "nvidia.com/gpu.present=true")
            yield kube
    finally:
        shutil.rmtree(DATA_DIR, ignore_errors=True)
        ours = f"--field-selector=spec.driver={DRIVER_NAME}"
        run("kubectl", "delete", "resourceslices", ours, check=False)  # There may be no such API.


def merged(base: Object, changes: Object) -> Object:
    """As helm merges values, except that lists are joined."""
    result = dict(base)
    for key, new in changes.items():
        if isinstance(old := base.get(key), dict) and isinstance(new, dict):
            result[key] = merged(old, new)
        else:
            result[key] = old + new if isinstance(old, list) else new
    return result


def condition(kube: Kube) -> tuple[str, str] | None:
    """The status and reason of the Node's GPUPluginReady."""
    conditions = kube.get("node", kube.node)["status"]["conditions"]
    ours = (c for c in conditions if c["type"] == "GPUPluginReady")
    return next(((c["status"], c["reason"]) for c in ours), None)


def wait_condition(kube: Kube, status: str, reason: str) -> None:
    wait_for(lambda: condition(kube) == (status, reason), f"GPUPluginReady={status} ({reason})")


def wait_driver_versions(kube: Kube, versions: list[str]) -> None:
    """Wait until the published devices are one for each of these versions."""

    def published() -> list[str]:
        devices = (device for item in kube.slices() for device in item["spec"].get("devices", []))
        return [d.get("basic", d)["attributes"]["driverVersion"]["version"] for d in devices]

    wait_for(lambda: published() == versions, f"devices with the driver versions {versions}")
