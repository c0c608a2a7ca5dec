"""Recording the processes that a cluster starts, so that no other is ever signalled."""

import contextlib
import os
from pathlib import Path

from .layout import STATE
from .shell import wait_for, write


def identity(pid: int) -> str | None:
    """Tell a live process from any other that has had, or will have, the same PID."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if fields[0] == "Z" else f"{pid} {fields[19]} {boot}"


def remember(name: str, pid: int) -> None:
    write(STATE / "pids" / name, identity(pid) or "")


def live_pid(name: str) -> int | None:
    """The PID recorded under a name, provided that the very same process still runs."""
    record = STATE / "pids" / name
    text = record.read_text() if record.exists() else ""
    if text and identity(pid := int(text.split()[0])) == text:
        return pid
    return None


def end(name: str, signum: int, seconds: float) -> None:
    if pid := live_pid(name):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)
        wait_for(f"{name} to exit", lambda: not live_pid(name), seconds)
