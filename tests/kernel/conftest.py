"""Tests on a real kernel with an IOMMU, which tests/rigs/kernel provides."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.kernel.guest import GPUS_VARIABLE, Guest
from tests.support.forking import ForkingSandbox
from tests.support.tiers import require


@pytest.fixture(scope="session", autouse=True)
def guest(tmp_path_factory):
    """The machine as it is. Nothing here may run on any other, whose devices it would unbind."""
    require(GPUS_VARIABLE in os.environ, "needs the test kernel: run `make test-kernel`")
    return Guest(tmp_path_factory.mktemp("guest"))


@pytest.fixture
def machine(guest):
    guest.reset()
    return guest


@pytest.fixture
def sandbox(machine):
    environment = machine.environment | {"RESCAN_INTERVAL": "2"}
    with (
        tempfile.TemporaryDirectory(dir="/run") as folder,
        closing(ForkingSandbox(Path(folder), environment)) as sandbox,
    ):
        sandbox.pause = 0.3  # Under emulation, a busy wait would starve the daemon.
        sandbox.slowness = 4  # And a short deadline would pass before NVML has answered.
        yield sandbox
        print(sandbox.log)
