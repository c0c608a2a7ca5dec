"""Sets up structured logging, as text or JSON. Each line names the claim that it concerns."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

DEBUG_VERBOSITY = 6  # Charts pass -v 4 by default, which should not flood a node's log.

_context: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("log context", default=())
_PLAIN = re.compile(r"[\w./:@,+-]+", re.ASCII)


@contextmanager
def context(**fields: str) -> Iterator[None]:
    """Add fields to everything that this thread logs meanwhile."""
    token = _context.set((*_context.get(), *fields.items()))
    try:
        yield
    finally:
        _context.reset(token)


class _Formatter(logging.Formatter):
    """Formats each record as one line, whatever characters its values hold."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "msg": record.getMessage(),
            **dict(_context.get()),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields)
        return " ".join(
            f"{key}={value if _PLAIN.fullmatch(value) else json.dumps(value)}"
            for key, value in fields.items()
        )


def configure(log_format: str, verbosity: int) -> None:
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None  # The documented way to spare each line a walk up the stack.
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    level = logging.DEBUG if verbosity >= DEBUG_VERBOSITY else logging.INFO
    logging.getLogger("plugin").setLevel(level)
