"""The result type of the doctor's checks, and helpers that build results."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from plugin.model.report import NodeReport


class Finding(Struct, frozen=True):
    """One row of the doctor's output: a check, its outcome and an explanation."""

    check: str
    status: Literal["ok", "skip", "warn", "fail"]
    message: str


def failures(check: str, messages: Iterable[str], otherwise: str) -> Iterator[Finding]:
    """Yield a failure for each message or, if there are none, one `ok` that says `otherwise`."""
    found = [Finding(check, "fail", message) for message in messages]
    yield from found or [Finding(check, "ok", otherwise)]


def reported(report: NodeReport, *reasons: str) -> list[str]:
    """Return the messages of the node's problems that have one of these reasons."""
    return [problem.message for problem in report.problems if problem.reason in reasons]
