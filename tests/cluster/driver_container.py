"""Simulated GPUs that a pod can reach, and a driver that comes and goes as the operator's does."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plugin.sim.hardware import SimGpu
from plugin.sim.node import DRIVER_ROOT, SimNode
from tests.cluster.daemon import DATA_DIR
from tests.cluster.kube import run
from tests.support import real_driver

# The one folder that a plugin's pod can write to, and knows by the same path as the node does.
SIMULATOR = DATA_DIR.with_name("simulated-node")


class DriverContainer:
    def __init__(self, node: SimNode, folder: Path) -> None:
        self.node = node
        self.version: str | None = None
        self._folder = folder

    def start(self, version: str) -> None:
        """Load the module, then mount the container's root where the plugin looks for it."""
        root = self._folder / version
        if not root.exists():
            real_driver.install(root, version)
        self.node.load_driver(version)
        shutil.rmtree(root / "dev", ignore_errors=True)
        run("cp", "--archive", self.node.kernel.dev, root)
        run("mount", "--bind", root, DRIVER_ROOT)
        self.version = version

    def stop(self) -> None:
        if self.version:
            self.node.remove_driver()
            run("umount", "--lazy", DRIVER_ROOT)
            self.version = None


@contextmanager
def driver_container(folder: Path, gpus: list[SimGpu]) -> Iterator[DriverContainer]:
    """A node with those GPUs, whose driver has yet to be started."""
    Path(DRIVER_ROOT).mkdir(parents=True)
    node = SimNode.build(SIMULATOR, gpus, driver_version=None, real_nodes=True)
    driver = DriverContainer(node, folder)
    # With the driver's list of GPUs in /proc, the pod's NVML workers really confine themselves.
    (listed := node.root / "proc/driver").mkdir()
    run("mount", "--bind", listed, "/proc/driver")
    try:
        yield driver
    finally:
        run("umount", "--lazy", "/proc/driver")
        driver.stop()
        Path(DRIVER_ROOT).rmdir()
        shutil.rmtree(SIMULATOR)


def pod_environment(node: SimNode) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in real_driver.environment(node).items()]
