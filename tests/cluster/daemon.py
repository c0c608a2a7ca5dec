"""The installed daemon, run on the cluster's node with the kubelet's usual paths."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from plugin.model import DRIVER_NAME
from plugin.sim.node import SimNode
from tests.cluster.kube import Kube, run
from tests.cluster.manifests import Object
from tests.support.waiting import wait_for

CDI_DIR = Path("/etc/cdi")
DATA_DIR = Path("/var/lib/kubelet/plugins") / DRIVER_NAME


class Daemon:
    def __init__(self, process: subprocess.Popen[bytes], log_file: Path) -> None:
        self._process = process
        self._log_file = log_file

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def assert_running(self) -> None:
        assert self._process.poll() is None, f"the daemon has exited. Its log:\n{self.log}"

    def wait_for_log(self, text: str, times: int = 1) -> None:
        def logged() -> bool:
            self.assert_running()
            return self.log.count(text) >= times

        wait_for(logged, f"the daemon to log {text!r}")


@contextmanager
def running(command: str, *args: object, environment: Mapping[str, str]) -> Iterator[Daemon]:
    """Yield once the kubelet knows the daemon. Afterwards the node is as if it had never run."""
    argv = [Path(sysconfig.get_path("scripts"), command), *map(str, args)]
    inherited = {name: os.environ[name] for name in ("PATH", "KUBECONFIG")}
    env = {**inherited, "NODE_NAME": os.environ["CLUSTER_NODE"], **environment}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(argv, env=env, cwd="/", stdin=subprocess.DEVNULL, stderr=log)
        daemon = Daemon(process, Path(log.name))
        try:
            daemon.wait_for_log("registered with the kubelet")
            yield daemon
        finally:
            process.terminate()
            process.wait(60)
            print(daemon.log)
            shutil.rmtree(DATA_DIR, ignore_errors=True)
            run(
                "kubectl", "delete", "resourceslices", f"--field-selector=spec.driver={DRIVER_NAME}"
            )


def published(kube: Kube) -> dict[str, str]:
    """The PCI address of each device that the scheduler can see, by name."""
    devices = (device for item in kube.slices() for device in item["spec"].get("devices", []))
    address = "resource.kubernetes.io/pciBusID"
    return {d["name"]: d.get("basic", d)["attributes"][address]["string"] for d in devices}


def wait_published(kube: Kube, node: SimNode) -> None:
    """Wait until the devices are exactly the node's GPUs that are on the nvidia driver."""
    minors = {address: node.minor_of(address) for address in node.addresses}
    wanted = {f"gpu-{minor}": address for address, minor in minors.items() if minor is not None}
    wait_for(lambda: published(kube) == wanted, f"exactly the devices {wanted}")


def cdi_specs() -> list[Object]:
    return [json.loads(path.read_text()) for path in CDI_DIR.iterdir()]


def leftovers() -> list[Path]:
    """Every file on the node that belongs to a claim."""
    paths = (*CDI_DIR.rglob("*"), *DATA_DIR.glob("claims/**/*"))
    return [path for path in paths if path.is_file()]
