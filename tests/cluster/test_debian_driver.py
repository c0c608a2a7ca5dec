"""NVIDIA's own files, as Debian packages them, on a machine that has no kernel module for them."""

import os
from pathlib import Path

import pytest

from plugin.sim.node import SimNode, h100s
from tests.cluster.daemon import published, running
from tests.cluster.gpu_node import start_gpu_pods
from tests.cluster.kube import run
from tests.rigs.cluster.layout import DEBIAN_IMAGE, REDHAT_IMAGE
from tests.support import real_driver

pytestmark = pytest.mark.skipif(
    Path("/sys/module/nvidia").exists(), reason="this machine has the nvidia module loaded"
)

CUDA_PROGRAM = r"""
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int (*error_name)(int, const char **) = cuda ? dlsym(cuda, "cuGetErrorName") : NULL;
    const char *name = NULL;
    if (error_name) error_name(100, &name);
    puts(name ? name : dlerror());
    return 0;
}
"""


@pytest.fixture
def node(tmp_path):
    node = SimNode.build(tmp_path / "node", h100s(2), driver_version=None, real_nodes=True)
    # NVML insists on the control node's true numbers, so the container must be allowed those.
    run("mknod", "--mode=666", node.kernel.dev / "nvidiactl", "c", 195, 255)
    [library] = Path(os.environ["CLUSTER_DEBIAN_DRIVER"]).rglob("libcuda.so.*.*")
    node.load_driver(library.name.removeprefix("libcuda.so."))
    yield node
    Path("/dev/nvidiactl").unlink(missing_ok=True)  # The real NVML makes it, module or not.


def on_debians_driver(environment):
    root = os.environ["CLUSTER_DEBIAN_DRIVER"]
    flags = f"--nvidia-driver-root={root}", f"--container-driver-root={root}"
    return running("gpu-kubelet-plugin", *flags, environment=environment)


@pytest.fixture
def daemon_with_simulated_nvml(kube, node):
    """Only the daemon's NVML is simulated. Its specs hold the real one, with the other files."""
    with on_debians_driver(node.environment):
        yield
        kube.release_claims()


@pytest.mark.usefixtures("daemon_with_simulated_nvml")
def test_both_families_of_image_load_the_real_libraries(kube, tmp_path):
    program = real_driver.compile_c(CUDA_PROGRAM, tmp_path / "cuda-program", "-ldl")
    images = {"debian": DEBIAN_IMAGE, "redhat": REDHAT_IMAGE}

    for pod in start_gpu_pods(kube, images, mounts={"/cuda-program": program}):
        assert kube.exec(pod, "/cuda-program") == "CUDA_ERROR_NO_DEVICE\n"
        # Without libnvidia-ml it would stop earlier, and say that it cannot find that.
        complaint = kube.exec(pod, "sh", "-c", "! nvidia-smi")
        assert "couldn't communicate with the NVIDIA driver" in complaint


def test_the_daemon_waits_when_the_real_nvml_finds_no_module(kube, node):
    with on_debians_driver(real_driver.environment(node)) as daemon:
        daemon.wait_for_log("waiting for the NVIDIA driver: NVML does not initialise")

        assert "Driver Not Loaded" in daemon.log
        assert published(kube) == {}
        daemon.assert_running()
