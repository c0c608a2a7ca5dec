"""What a check has to say."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from plugin.model.report import NodeReport


class Finding(Struct, frozen=True):
    check: str
    status: Literal["ok", "skip", "warn", "fail"]
    message: str


def failures(check: str, messages: Iterable[str], otherwise: str) -> Iterator[Finding]:
    found = [Finding(check, "fail", message) for message in messages]
    yield from found or [Finding(check, "ok", otherwise)]


def reported(report: NodeReport, *reasons: str) -> list[str]:
    return [problem.message for problem in report.problems if problem.reason in reasons]
