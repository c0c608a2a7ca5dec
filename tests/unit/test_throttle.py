import pytest

from plugin.kube import api
from plugin.kube.api import ApiUnavailable, Throttle
from plugin.runtime import timing
from plugin.runtime.timing import Deadline


class Clock:
    """Time that passes only in sleep."""

    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def pauses(self, throttle, count):
        pauses = []
        for _ in range(count):
            before = self.now
            throttle.wait(Deadline(60))
            pauses.append(self.now - before)
        return pauses


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (api, timing):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("qps", "burst", "pauses"),
    [
        (0, 10, [0] * 50),
        (-1, 10, [0] * 50),
        (4, 3, [0, 0, 0, 0.25, 0.25]),
        (2, 0, [0, 0.5, 0.5]),
    ],
)
def test_a_burst_is_free_and_rest_earns_back_no_more_than_one(clock, qps, burst, pauses):
    throttle = Throttle(qps, burst)
    assert clock.pauses(throttle, len(pauses)) == pauses
    clock.sleep(3600)
    assert clock.pauses(throttle, len(pauses)) == pauses


@pytest.mark.parametrize("qps", [0, 4])
def test_the_longest_pause_that_the_server_asked_for_is_kept(clock, qps):
    throttle = Throttle(qps, 10)
    throttle.hold_off(3)
    throttle.hold_off(1)
    assert clock.pauses(throttle, 1) == [3]


def test_a_call_that_would_miss_its_deadline_fails_without_waiting_or_taking_a_turn(clock):
    throttle = Throttle(1, 1)
    throttle.wait(Deadline(60))
    with pytest.raises(ApiUnavailable, match="throttled"):
        throttle.wait(Deadline(0.5))
    assert clock.pauses(throttle, 1) == [1]
