"""Asks NVML about each GPU in the background, and only when something about it has changed."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec

from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.model.gpu import Facts
from plugin.model.mig import Mig
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff, Deadline

Answers = dict[str, Facts | NvmlError | None]


@dataclass
class _Question:
    token: object
    answer: Facts | NvmlError | None = None
    ask_at: float | None = 0.0
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 60))


class Prober:
    def __init__(self, nvml: Nvml, timeout: float, interval: float) -> None:
        self._nvml = nvml
        self._timeout = timeout
        self._interval = interval
        self.on_answer: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._questions: dict[str, _Question] = {}
        self._hands_off: set[str] = set()

    @contextmanager
    def hands_off(self, address: str) -> Iterator[None]:
        """Ask nothing while the GPU is being changed, and everything again afterwards."""
        with self._lock:
            self._hands_off.add(address)
            self._questions.pop(address, None)
        try:
            self.on_answer()
            yield
        finally:
            self._hands_off.remove(address)
            self.on_answer()

    def answers(self, library: str, tokens: Mapping[str, object]) -> Answers:
        """What is known of these GPUs, at once; None while the question is open.

        An answer holds for as long as its GPU's token stays the same. A failure is retried.
        """
        with self._lock:
            self._questions = {
                address: self._question(address, token) for address, token in tokens.items()
            }
            now = time.monotonic()
            due = [
                address
                for address, question in self._questions.items()
                if question.ask_at is not None
                and question.ask_at <= now
                and address not in self._hands_off
                and not self._nvml.is_stuck(address)
            ]
            calls = self._nvml.start(library, "describe", due) if due else []
            for address, call in zip(due, calls, strict=True):
                self._questions[address].ask_at = None
                spawn("probe", partial(self._collect, self._questions[address], call))
            return {address: question.answer for address, question in self._questions.items()}

    def _question(self, address: str, token: object) -> _Question:
        last = self._questions.get(address)
        if last and last.token == token:
            return last
        # A GPU that failed stays failed until it answers.
        return _Question(
            token, last.answer if last and isinstance(last.answer, NvmlError) else None
        )

    def _collect(self, question: _Question, call: Call) -> None:
        try:
            question.answer = facts = msgspec.convert(call.result(Deadline(self._timeout)), Facts)
            question.ask_at = time.monotonic() + self._shelf_life(facts.mig)
        except NvmlError as error:
            question.answer = error
            question.ask_at = time.monotonic() + question.backoff.next()
        self.on_answer()

    def _shelf_life(self, mig: Mig) -> float:
        """Instances show in /proc, but a change of MIG mode shows nowhere unless we ask."""
        if mig.enabled != mig.pending or (mig.enabled and not mig.instances):
            return self._interval * 5  # An administrator is halfway through something.
        return self._interval * 150 if mig.profiles and not mig.enabled else math.inf
