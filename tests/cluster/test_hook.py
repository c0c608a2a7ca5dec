"""The container runtime runs nvidia-cdi-hook as the specs ask."""

import pytest

from cdi.driver_files import MULTIARCH_DIR
from plugin.sim.node import DRIVER_VERSION
from tests.cluster.gpu_node import operator_node, plugin_on, start_gpu_pods
from tests.rigs.cluster.layout import DEBIAN_IMAGE

# Like the real one, it needs the container's state on its standard input.
RECORDING_HOOK = """#!/bin/sh
grep -q '"bundle"' && echo "$@" >> {record}
"""


@pytest.fixture
def record(kube, tmp_path):
    """The file in which the daemon's hook notes each call."""
    record, hook = tmp_path / "calls", tmp_path / "nvidia-cdi-hook"
    hook.write_text(RECORDING_HOOK.format(record=record))
    hook.chmod(0o755)
    with (
        operator_node(tmp_path / "node", gpus=1) as node,
        plugin_on(node, f"--nvidia-cdi-hook-path={hook}"),
    ):
        yield record
        kube.release_claims()


def test_the_hook_is_told_to_link_and_cache_the_mounted_libraries(kube, record):
    start_gpu_pods(kube, {"pod": DEBIAN_IMAGE})

    links, *others = record.read_text().splitlines()
    libcuda = f"libcuda.so.{DRIVER_VERSION}"
    assert links.startswith("create-symlinks --link ")
    assert f"--link {libcuda}::{MULTIARCH_DIR}/libcuda.so.1 " in links
    assert others == [
        f"enable-cuda-compat --host-driver-version {DRIVER_VERSION}",
        f"update-ldcache --folder {MULTIARCH_DIR} --folder {MULTIARCH_DIR}/vdpau",
        "disable-device-node-modification",
    ]
    kube.exec("pod", "test", "-s", f"{MULTIARCH_DIR}/{libcuda}")
