"""Tests on this machine's own GPUs. They only read, so they can run beside real work.

With no GPU they are skipped, even with CI=true: few CI machines have one.
"""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from plugin.sim.sandbox import Sandbox
from tests.support.nvml_contract import reported_gpus


@pytest.fixture(scope="session")
def gpus():
    if not shutil.which("nvidia-smi") or not any(Path("/dev").glob("nvidia[0-9]*")):
        pytest.skip("needs an NVIDIA GPU and its driver")
    gpus = reported_gpus()
    if all(gpu.mig_enabled for gpu in gpus):
        pytest.skip("needs a GPU that is not in MIG mode")
    if not all(Path("/sys/bus/pci/devices", gpu.address).exists() for gpu in gpus):
        pytest.skip("needs a sysfs that shows the GPUs")
    return gpus


@pytest.fixture(scope="session")
def sandbox(gpus):
    """The daemon on this machine, with a simulated API server and kubelet."""
    environment = {"NVIDIA_DRIVER_ROOT": "auto", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Short enough for a socket.
        closing(Sandbox(Path(folder), environment)) as sandbox,
    ):
        sandbox.start()
        yield sandbox
