"""The `test` subcommand: a cluster that lasts for one command."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from .layout import MODULE
from .prerequisites import unmet_prerequisites
from .shell import Failure, exit_status, forward_signals, say


def run_in_fresh_cluster(up_options: list[str], command: list[str]) -> int:
    """Return the command's exit status, or 0 as a skip if this machine cannot run a cluster."""
    if advice := unmet_prerequisites():
        reason = "this machine cannot run the test cluster:\n  - " + "\n  - ".join(advice)
        if os.environ.get("CI") == "true":
            raise Failure(reason)
        say(f"skipped, because {reason}")
        return 0

    # A short name, because tests bind Unix sockets below it.
    directory = Path(tempfile.mkdtemp(prefix="k8s-", dir="/var/tmp"))
    state, temporary = directory / "state", directory / "tmp"
    temporary.mkdir()
    environment = os.environ | {"CLUSTER_STATE": str(state), "TMPDIR": str(temporary)}

    def rig(*argv: str) -> int:
        child = subprocess.Popen([*MODULE, *argv], env=environment)
        forward_signals(child)
        return exit_status(child)

    try:
        if status := rig("up", *up_options):
            show_logs(state)
            return status
        return rig("run", *command)
    finally:
        for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(signum, signal.SIG_IGN)  # inherited, so `down` always finishes
        if subprocess.run([*MODULE, "down"], env=environment).returncode:
            raise Failure(f"could not clean up; run `down` with CLUSTER_STATE={state}")
        shutil.rmtree(directory)


def show_logs(state: Path) -> None:
    """The logs are about to be deleted, so show how each of them ends."""
    for log in sorted(state.glob("logs/*.log")):
        if lines := log.read_text(errors="replace").splitlines():
            say(f"{log.name} ends with:\n" + "\n".join(lines[-8:]))
