"""Asks NVML about each GPU in the background: at first, after a change, and now and then."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec

from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.model.gpu import Facts
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff, Clock

Answers = dict[str, Facts | NvmlError | None]

_CHEAP_SECONDS = 0.4
"""Up to this, a check once a minute keeps a GPU open under 1% of the time, its close included."""


@dataclass
class _Question:
    """The state of the queries about one GPU, for as long as its token stays the same."""

    token: object
    answer: Facts | NvmlError | None = None
    ask_at: float | None = 0.0
    """None while it is being asked."""
    repeats: int = 0
    """How often in a row the answer has been the same."""
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 60))

    @property
    def is_answered(self) -> bool:
        return isinstance(self.answer, Facts)


class Prober:
    """Holds NVML's latest answer about each GPU, and asks again when one is due."""

    def __init__(
        self,
        nvml: Nvml,
        *,
        interval: float,
        base_interval: float,
        on_answer: Callable[[], None],
        check_health: Callable[[str, Call], None] | None,
        clock: Clock,
    ) -> None:
        """A GPU that has answered is checked again after `interval`; with 0, never.

        `check_health` gets a `checkup` call before each answer, so that no faulty GPU is offered.
        """
        self._nvml = nvml
        self._interval = interval or math.inf
        self._base_interval = base_interval
        self._on_answer = on_answer
        self._check_health = check_health
        self._clock = clock
        self._lock = threading.Lock()
        self._questions: dict[str, _Question] = {}
        self._paused: set[str] = set()
        self._library = ""
        self._served: Collection[str] = ()

    @contextmanager
    def paused(self, address: str) -> Iterator[None]:
        """Ask nothing about the GPU meanwhile, and forget what was known of it."""
        with self._lock:
            self._paused.add(address)
            self._questions.pop(address, None)
        try:
            yield
        finally:
            with self._lock:
                self._paused.remove(address)
                self._questions.pop(address, None)

    def note_failure(self, address: str, error: NvmlError) -> None:
        """Another caller has found that the GPU does not answer. It is out until it does."""
        with self._lock:
            if (question := self._questions.get(address)) and question.is_answered:
                self._questions[address] = _Question(question.token, error, self._clock() + 1)
        self._on_answer()

    def answers(
        self, library: str, tokens: Mapping[str, object], served: Collection[str] = ()
    ) -> Answers:
        """What is known of these GPUs, at once; None while the question is open.

        An answer holds for as long as its GPU's token stays the same. A failure is retried. Those
        that are `served` are also checked again, one at a time so that their opens do not queue.
        """
        with self._lock:
            self._questions = {
                address: self._question(address, token) for address, token in tokens.items()
            }
            self._library, self._served = library, served
            self._ask_those_due()
            return {address: question.answer for address, question in self._questions.items()}

    def _ask_those_due(self) -> None:
        now = self._clock()
        checking = any(q.is_answered and q.ask_at is None for q in self._questions.values())
        for address, question in self._questions.items():
            if question.ask_at is None or question.ask_at > now or address in self._paused:
                continue
            if question.is_answered and (checking or address not in self._served):
                continue
            checking |= question.is_answered
            question.ask_at = None
            # Started under the lock, so that whoever closes the GPU next ends them too.
            names = ("checkup", "modes", "describe")
            calls = [self._nvml.start(self._library, name, [address])[0] for name in names]
            spawn("probe", partial(self._collect, question, calls))

    def _question(self, address: str, token: object) -> _Question:
        last = self._questions.get(address)
        if last and last.token == token:
            return last
        if last and address not in self._paused:
            self._nvml.outdate(address)
        # A GPU that failed stays failed until it answers.
        if last and isinstance(last.answer, NvmlError):
            return _Question(token, last.answer)
        return _Question(token)

    def _collect(self, question: _Question, calls: list[Call]) -> None:
        last = question.answer
        # NVLinks come up late after a boot, so now and then a check asks about everything.
        answer = self._examine(None if question.repeats % 10 == 9 else last, *calls)
        seconds = sum(call.seconds for call in calls)
        if isinstance(answer, Facts):
            question.answer = answer
            question.repeats = question.repeats + 1 if answer == last else 0
            question.backoff.reset()
            pause = self._time_to_next_check(question, answer, seconds)
        else:
            question.answer = last if answer.kind == "aborted" else answer
            pause = max(question.backoff.next(), seconds)
        with self._lock:
            question.ask_at = self._clock() + pause
            if question.answer == last:
                self._ask_those_due()
                return
        self._on_answer()

    def _examine(
        self, last: object, checkup: Call, modes: Call, describe: Call
    ) -> Facts | NvmlError:
        """The `last` facts stand if the GPU's modes still agree with them."""
        try:
            if self._check_health:
                self._check_health(checkup.address, checkup)
            if isinstance(last, Facts) and modes.result() == _modes(last):
                return last
            return msgspec.convert(describe.result(), Facts)
        except NvmlError as error:
            return error
        finally:
            for call in (checkup, modes, describe):
                call.abort()

    def _time_to_next_check(self, question: _Question, facts: Facts, seconds: float) -> float:
        """`seconds` is what the answer cost. Without persistence mode, that is a cold start."""
        if self._nvml.why_shared:  # Each GPU's check opens all the others too.
            seconds *= len(self._questions)
        if seconds > _CHEAP_SECONDS or self._interval == math.inf:
            return self._interval * max(1, seconds / _CHEAP_SECONDS)
        mig = facts.mig
        if mig.enabled != mig.pending or (mig.enabled and not mig.instances):
            # An administrator may be halfway through a change of mode, which shows nowhere else.
            return min(self._interval, self._base_interval * 5 * 2.0 ** min(question.repeats, 16))
        return self._interval


def _modes(facts: Facts) -> list[bool]:
    """What an administrator can change that shows neither in sysfs nor in /proc."""
    return [facts.persistence, facts.mig.enabled, facts.mig.pending]
