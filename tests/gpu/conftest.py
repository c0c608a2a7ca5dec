"""Tests on this machine's own GPUs. They only read, so they can run beside real work.

With no GPU they are skipped, even with CI=true: few CI machines have one.
"""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from plugin.sim.sandbox import Sandbox
from tests.support.nvml_contract import QUERY, ReportedGpu


def nvidia_smi(*flags: str) -> str:
    return subprocess.check_output(["nvidia-smi", *flags], text=True, timeout=120)


def describe(line: str) -> ReportedGpu:
    """The minor is not among the fields that can be queried, so it comes from the long report."""
    uuid = line.partition(",")[0]
    report = nvidia_smi("--query", f"--id={uuid}")
    [minor] = re.findall(r"Minor Number\s*: (\d+)", report)
    below = nvidia_smi("-L").partition(uuid)[2].partition("\nGPU ")[0]
    # A compute instance that is only part of its GPU instance is named like 1c.3g.40gb.
    return ReportedGpu.parse(line, int(minor), re.findall(r"MIG \d+g.*UUID: (MIG-[^)]+)", below))


@pytest.fixture(scope="session")
def gpus():
    if not shutil.which("nvidia-smi") or not any(Path("/dev").glob("nvidia[0-9]*")):
        pytest.skip("needs an NVIDIA GPU and its driver")
    listing = nvidia_smi(f"--query-gpu={QUERY}", "--format=csv,noheader,nounits")
    gpus = [describe(line) for line in listing.splitlines()]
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
