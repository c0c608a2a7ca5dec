"""A real kernel meets the contract that tests/scenario holds the simulator to."""

from tests.support.binding_contract import OnDemandContract, PreboundContract
from tests.support.recovery_contract import CrashContract, HangContract


class TestPrebound(PreboundContract):
    pass


class TestOnDemand(OnDemandContract):
    pass


class TestHangs(HangContract):
    pass


class TestCrashes(CrashContract):
    position = 1  # A round takes many seconds here, so the card has one function.
