"""Running programs, writing files and reporting failures."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Failure(Exception):
    """A problem to report without a traceback."""


def say(message: str) -> None:
    print(f"cluster: {message}", file=sys.stderr, flush=True)


def sh(*argv: object, **options: Any) -> str:
    """Run a command and return its standard output."""
    words = [str(word) for word in argv]
    try:
        done = subprocess.run(words, capture_output=True, text=True, **options)
    except FileNotFoundError:
        raise Failure(f"{words[0]} is not installed") from None
    if done.returncode:
        raise Failure(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def forward_signals(child: subprocess.Popen[bytes]) -> None:
    """From now on, leave it to the child to act on requests to end."""

    def forward(signum: int, _frame: object) -> None:
        if signum != signal.SIGINT or not os.isatty(0):  # a terminal sends Ctrl-C to both
            child.send_signal(signum)

    for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(signum, forward)


def exit_status(child: subprocess.Popen[bytes]) -> int:
    """Wait for the child, and return its status as a shell would."""
    status = child.wait()
    return status if status >= 0 else 128 - status


def write(path: Path | str, content: str | dict[str, Any]) -> Path:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2) + "\n")
    return path


def wait_for(what: str, check: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not check():
        if time.monotonic() > deadline:
            raise Failure(f"timed out after {seconds:g} s waiting for {what}")
        time.sleep(0.1)
