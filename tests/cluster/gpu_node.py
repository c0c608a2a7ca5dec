"""The cluster's node, fitted with simulated GPUs and a driver where the GPU Operator puts it."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from plugin.sim.node import DRIVER_ROOT, DRIVER_VERSION, SimNode, h100s
from tests.cluster.daemon import Daemon, running
from tests.cluster.kube import Kube, run
from tests.cluster.manifests import device_class, resource_claim, sleeping_pod
from tests.support import real_driver

# Stands for the daemon's own mount of the driver root, which no container runtime would see.
OUR_MOUNT = "/run/driver-root"

GPU_CLASS = "gpu.nvidia.com"
_IS_GPU = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"


@contextmanager
def operator_node(folder: Path, gpus: int) -> Iterator[SimNode]:
    """As with a driver container, the GPUs' nodes are in the driver root's dev/, not in /dev."""
    node = SimNode.build(folder, h100s(gpus), driver_version=None, real_nodes=True)
    node.load_driver(DRIVER_VERSION)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, DRIVER_ROOT)
        real_driver.install(Path(DRIVER_ROOT), DRIVER_VERSION)
        run("cp", "--archive", node.kernel.dev, DRIVER_ROOT)
        run("mount", "--bind", "--mkdir", DRIVER_ROOT, OUR_MOUNT)
        cleanup.callback(run, "umount", OUR_MOUNT)
        yield node


@contextmanager
def plugin_on(node: SimNode, *flags: str) -> Iterator[Daemon]:
    roots = f"--nvidia-driver-root={DRIVER_ROOT}", f"--container-driver-root={OUR_MOUNT}"
    environment = real_driver.environment(node)
    with running("gpu-kubelet-plugin", *roots, *flags, environment=environment) as daemon:
        yield daemon


def start_gpu_pods(
    kube: Kube, images: dict[str, str], mounts: dict[str, Path] | None = None
) -> dict[str, int]:
    """Run a pod of each name, with a claim for one GPU, and return the minor that each got."""
    kube.apply(device_class(kube.resource_api, GPU_CLASS, selectors=[_IS_GPU]))
    for name, image in images.items():
        claim = resource_claim(kube.resource_api, name, GPU_CLASS)
        kube.apply(claim, sleeping_pod(name, claims=[name], image=image, mounts=mounts))
    minors = {}
    for name in images:
        kube.wait_running(name)
        [result] = kube.get("resourceclaim", name)["status"]["allocation"]["devices"]["results"]
        minors[name] = int(result["device"].removeprefix("gpu-"))
    return minors
