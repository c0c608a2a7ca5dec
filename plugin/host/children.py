"""Runs child processes with a deadline, since one may hang in the kernel for ever."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from plugin.model.errors import PluginError
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Deadline

_HOST_PATH = "/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin:/run/current-system/sw/bin"


class StillRunning(PluginError):
    """A child did not end by its deadline. What it was asked to do may still happen."""


def run_child(
    what: str,
    argv: Sequence[str],
    deadline: Deadline,
    *,
    stdin: str = "",
    keep: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> str:
    """Return the program's output. `what` describes it in errors, and it inherits `keep`.

    A process that hangs in the kernel cannot be killed, so it is never waited for past the
    deadline. It has none of our sockets or locks, and so cannot keep a successor from starting.
    """
    if deadline.expired:
        raise PluginError(f"{what} was not started, for lack of time; try again")
    search_path = f"{os.environ.get('PATH', '/usr/local/bin')}:{_HOST_PATH}"
    # Files rather than pipes: the input is whole before the child starts, whenever we are killed.
    with open(os.memfd_create("in"), "w+") as source, open(os.memfd_create("out"), "rb") as sink:
        source.write(stdin)
        source.seek(0)
        try:
            child = subprocess.Popen(
                argv,
                stdin=source,
                stdout=sink,
                stderr=sink,
                pass_fds=keep,
                env=os.environ | {"PATH": search_path, "LC_ALL": "C"} | dict(env or {}),
                start_new_session=True,
            )
        except OSError as error:
            raise PluginError(f"{what} failed: cannot run {argv[0]}: {error.strerror}") from error
        reaper = spawn("child", child.wait)
        reaper.join(deadline.remaining)
        if reaper.is_alive():
            raise StillRunning(f"{what} has not returned")
        output = os.pread(sink.fileno(), 65536, 0).decode(errors="replace")
    return checked(what, child.returncode, output)


def checked(what: str, status: int, output: str) -> str:
    """Return a program's output, or raise with its last line if the program failed."""
    if status:
        last_line = output.strip().rpartition("\n")[2] or f"exit status {status}"
        raise PluginError(f"{what} failed: {last_line}")
    return output
