"""Collects the node's current problems. Readiness, Events and the Node condition come from them."""

import logging
import threading
from collections.abc import Callable

from msgspec import Struct

log = logging.getLogger(__name__)


class Problem(Struct, frozen=True):
    """One thing that is wrong on the node."""

    reason: str  # CamelCase, for conditions and Events.
    message: str
    blocking: bool = False
    """Whether the node is not ready because of it."""
    expected: bool = False
    """Normal for a start or for a kind of node, and so not worth a warning."""

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class Summary(Struct, frozen=True):
    """The node's problems at one moment, and whether it is ready."""

    problems: tuple[Problem, ...]
    """Blocking problems come first. Within each group, unexpected ones come first."""

    @property
    def ready(self) -> bool:
        return not any(problem.blocking for problem in self.problems)

    @property
    def reason(self) -> str:
        return "Ready" if self.ready else self.problems[0].reason

    @property
    def lines(self) -> list[str]:
        shown = [str(p) for p in self.problems if p.blocking or not p.expected]
        return ["ready", *shown] if self.ready else shown


class Status:
    """Holds the problems that each component reports, and tells listeners of changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_source: dict[str, tuple[Problem, ...]] = {}
        self._listeners: list[Callable[[], None]] = []

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def report(self, source: str, *problems: Problem) -> None:
        """Replace the problems that `source` reported before. With none, clear them."""
        with self._lock:
            before = self._by_source.get(source, ())
            if problems == before:
                return
            self._by_source[source] = problems
        for problem in problems:
            if problem not in before:
                level = logging.INFO if problem.expected else logging.WARNING
                log.log(level, "%s", problem)
        remaining = {problem.reason for problem in problems}
        for reason in {problem.reason for problem in before if not problem.expected} - remaining:
            log.info("%s: resolved", reason)
        for listener in self._listeners:
            listener()

    @property
    def problems(self) -> list[Problem]:
        with self._lock:
            return [problem for problems in self._by_source.values() for problem in problems]

    def summary(self) -> Summary:
        return Summary(tuple(sorted(self.problems, key=lambda p: (not p.blocking, p.expected))))
