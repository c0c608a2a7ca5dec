"""Retries end in time, and with the real cause."""

import pytest

from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.runtime import timing
from plugin.runtime.timing import Deadline, retry
from tests.support.toys import Clock


@pytest.fixture
def failure(monkeypatch):
    """Each attempt takes a share of the time that is left, and fails. The last one repeats."""
    clock = Clock()
    monkeypatch.setattr(timing.time, "sleep", lambda s: setattr(clock, "now", clock.now + s))

    def failure(seconds, *attempts):
        deadline, made = Deadline(seconds, clock), []

        def attempt():
            share, kind, message = attempts[min(len(made), len(attempts) - 1)]
            made.append(message)
            clock.now += deadline.remaining * share
            raise kind(message)

        with pytest.raises(PluginError) as caught:
            retry(attempt, deadline)
        return str(caught.value), len(made)

    return failure


def test_an_attempt_that_used_up_most_of_the_time_is_not_made_again(failure):
    assert failure(45, (0.8, Unavailable, "the pod has not started")) == (
        "the pod has not started",
        1,
    )


def test_a_hang_on_a_retry_does_not_hide_the_first_cause(failure):
    message, _ = failure(45, (0, Busy, "DCGM has it open"), (1, PluginError, "no answer"))
    assert message == "DCGM has it open; then, on a retry: no answer"


def test_an_attempt_with_next_to_no_time_is_not_reported_at_all(failure):
    attempts = (0, Unavailable, "the server is down"), (1, Unavailable, "no answer within 0 s")
    assert failure(0.9, *attempts) == ("the server is down", 2)


def test_a_wait_that_is_over_is_not_reported_in_place_of_what_came_after_it(failure):
    wait, cause = (0, Unavailable, "NVML has not answered yet"), (0, Unavailable, "no nvidia-uvm")
    assert failure(0.9, wait, cause, (1, Unavailable, "no time"))[0] == "no nvidia-uvm"


def test_a_refusal_replaces_the_wait_before_it(failure):
    attempts = (0, Unavailable, "NVML has not answered yet"), (0, PluginError, "the gate is off")
    assert failure(45, *attempts) == ("the gate is off", 2)
