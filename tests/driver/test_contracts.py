"""The real daemon on NVIDIA's real libraries meets the contracts that the simulator is held to."""

import re

import pytest

from tests.driver.real_gpus import real_gpus
from tests.support import driver_contract
from tests.support.nvml_contract import NvmlContract, nvidia_smi, reported_gpus


class TestNvml(NvmlContract):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls):
        """One of three GPUs is divided."""
        with real_gpus(3) as node:
            nvidia_smi("-i", "2", "-mig", "1")
            nvidia_smi("mig", "-i", "2", "-cgi", "3g.40gb,1g.10gb", "-C")
            yield node

    @pytest.fixture(scope="class")
    @classmethod
    def gpus(cls, node):
        return reported_gpus()

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, node, gpus):
        node.sandbox.start()
        return node.sandbox


class TestIsolation(driver_contract.IsolationContract):
    pass


class TestSlowness(driver_contract.SlownessContract):
    start_seconds, nvml_timeout = 3.5, 20  # As A100 hosts report, and the default.


class TestDiscovery(driver_contract.DiscoveryContract):
    def indexes(self, gpus):
        listing = re.findall(r"^GPU (\d+): .*UUID: (.*)\)", nvidia_smi("-L"), re.MULTILINE)
        return {uuid: index for index, uuid in listing}


class TestSettings(driver_contract.SettingsContract):
    pass
