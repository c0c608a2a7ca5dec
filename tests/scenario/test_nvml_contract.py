"""The simulator, loaded as a shared library, meets the contract that tests/gpu holds GPUs to."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from plugin.sim.mig import uuid_of
from plugin.sim.node import SimNode, h100s
from plugin.sim.sandbox import Sandbox
from tests.support import real_driver
from tests.support.nvml_contract import NvmlContract, ReportedGpu

VERSION = "550.127.08"


@pytest.fixture(scope="module")
def node():
    """As a container may see it: of four GPUs, one cannot be opened and one is in MIG mode."""
    gpus = h100s(4)
    gpus[0].faults = {"*": "NO_PERMISSION"}
    gpus[2].mig_enabled = True
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short enough for a socket.
        node = SimNode.build(Path(folder), gpus, driver_version=None)
        real_driver.install(node.driver_root, VERSION)
        node.load_driver(VERSION)
        node.mig(gpus[2].address).create("3g.40gb", 4)
        yield node


@pytest.fixture(scope="module")
def gpus(node):
    return [
        ReportedGpu.parse(
            f"{gpu.uuid}, 0000{gpu.address.upper()}, NVIDIA H100 80GB HBM3, 81559, {VERSION}, 9.0, "
            + ("Enabled" if gpu.mig_enabled else "Disabled"),
            node.minor_of(gpu.address),
            [uuid_of(gpu, instance) for instance in gpu.instances],
        )
        for gpu in node.hardware.read().gpus.values()
        if not gpu.faults
    ]


@pytest.fixture(scope="module")
def sandbox(node):
    environment = node.environment
    del environment["PYTHONPATH"]  # It would put a stand-in in the place of the library.
    with closing(Sandbox(node.root, environment)) as sandbox:
        sandbox.start()
        yield sandbox


class TestSimulatedGpus(NvmlContract):
    pass
