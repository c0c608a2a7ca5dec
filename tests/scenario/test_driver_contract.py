"""The simulator meets the contract that tests/driver holds NVIDIA's real libraries to."""

import pytest

from plugin.sim.node import h100s
from tests.support import driver_contract
from tests.support.device_plugin import uuids
from tests.support.gpus import SimGpus


@pytest.fixture
def make_gpus(build):
    return lambda count: SimGpus(*build(h100s(count), driver_version="550.163.01"))


class TestIsolation(driver_contract.IsolationContract):
    pass


class TestSlowness(driver_contract.SlownessContract):
    start_seconds, nvml_timeout = 0.6, 4


class TestDiscovery(driver_contract.DiscoveryContract):
    def indexes(self, gpus):
        return dict(zip(uuids(gpus.node)[1:], "01", strict=True))


class TestSettings(driver_contract.SettingsContract):
    pass
