"""The built image, unchanged, in a DaemonSet that is shaped like the GPU Operator's."""

import shutil
from pathlib import Path
from string import Template

import pytest
import yaml

from plugin.sim.node import DRIVER_ROOT, DRIVER_VERSION, h100s
from tests.cluster.driver_container import driver_container, pod_environment
from tests.cluster.gpu_node import start_gpu_pods
from tests.cluster.helm import plugin_namespace, wait_driver_versions
from tests.rigs.cluster.layout import DEBIAN_IMAGE, PRODUCT_IMAGE
from tests.support.real_driver import smi_output

VALIDATIONS = Path("/run/nvidia/validations")
DRIVER_READY = f"""\
IS_HOST_DRIVER=false
NVIDIA_DRIVER_ROOT={DRIVER_ROOT}
DRIVER_ROOT_CTR_PATH=/driver-root
NVIDIA_DEV_ROOT={DRIVER_ROOT}
DEV_ROOT_CTR_PATH=/driver-root
"""


@pytest.fixture
def driver(tmp_path):
    with driver_container(tmp_path, h100s(1)) as driver:
        driver.start(DRIVER_VERSION)
        VALIDATIONS.mkdir()
        (VALIDATIONS / "driver-ready").write_text(DRIVER_READY)
        yield driver
        shutil.rmtree(VALIDATIONS)


@pytest.fixture
def operand(driver):
    """The namespace in which the plugin runs."""
    with plugin_namespace() as kube:
        template = Template(Path(__file__).with_name("operator.yaml").read_text())
        text = template.substitute(namespace=kube.namespace, image=PRODUCT_IMAGE)
        *rights, daemon_set = yaml.safe_load_all(text)
        [container] = daemon_set["spec"]["template"]["spec"]["containers"]
        container["env"] += pod_environment(driver.node)
        kube.apply(*rights, daemon_set)
        yield kube
        print(kube.kubectl("logs", "ds/operand", check=False))
        kube.kubectl("delete", "ds/operand", "--cascade=foreground")


def test_the_image_serves_as_the_operators_dra_driver(driver, operand, kube):
    operand.kubectl("rollout", "status", "ds/operand", "--timeout=120s")
    wait_driver_versions(kube, [DRIVER_VERSION])

    # The pod's own /driver-root stays on the first driver.
    driver.stop()
    wait_driver_versions(kube, [])
    driver.start("580.105.08")
    wait_driver_versions(kube, ["580.105.8"])
    minors = start_gpu_pods(kube, {"work": DEBIAN_IMAGE})
    assert kube.exec("work", "nvidia-smi") == smi_output("580.105.08", minors["work"])
    kube.delete("pod", "work")

    [pod] = operand.get("pods")
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    lines = operand.logs(pod["metadata"]["name"]).splitlines()
    skipped = [line for line in lines if "forbidden" in line.lower()]
    assert ["is forbidden, so" in line for line in skipped] == [True, True], "status and events"
