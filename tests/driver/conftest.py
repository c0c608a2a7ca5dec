"""Tests on NVIDIA's real libraries and programs, which tests/rigs/driver provides."""

from contextlib import ExitStack

import pytest

from tests.driver.real_gpus import real_gpus
from tests.rigs.driver import machine
from tests.support.tiers import require


@pytest.fixture(scope="session", autouse=True)
def rig():
    """Nothing here may run on any other machine, whose /dev NVIDIA's programs would write to."""
    require(machine.STATE.exists(), "needs NVIDIA's libraries: run `make test-driver`")


@pytest.fixture
def make_gpus():
    with ExitStack() as cleanup:
        yield lambda count: cleanup.enter_context(real_gpus(count))
