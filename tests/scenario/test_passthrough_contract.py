"""The simulator meets the contract that tests/kernel holds a real kernel to."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from plugin.sim.sandbox import Sandbox
from tests.support.binding_contract import OnDemandContract, PreboundContract
from tests.support.machine import SimMachine
from tests.support.recovery_contract import CrashContract, HangContract


@pytest.fixture
def machine():
    # Short enough for a socket. A write that a failed test left behind may still be adding files.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield SimMachine(Path(folder))


@pytest.fixture
def sandbox(machine):
    environment = machine.node.environment | {"RESCAN_INTERVAL": "0.1"}
    with closing(Sandbox(machine.node.root, environment)) as sandbox:
        yield sandbox
        print(sandbox.log)


class TestPrebound(PreboundContract):
    pass


class TestOnDemand(OnDemandContract):
    pass


class TestHangs(HangContract):
    pass


class TestCrashes(CrashContract):
    pass
