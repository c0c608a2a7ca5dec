"""An MPS control daemon's folder, which the plugin and the daemon's supervisor share.

The plugin starts a daemon by writing its spec to `order.json`, and stops it by deleting that file.
The supervisor holds `lock` for as long as it runs, and reports the outcome in `status`.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from cdi.driver_files import DriverFiles
from plugin.host.tools import Tools
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline

CONTROL = "nvidia-cuda-mps-control"
READY = "ready"
_LONGEST_FOLDER = 64  # Of a socket's 107 bytes, the rest are for the daemon's own names.


class MpsSpec(Struct, frozen=True):
    """The GPUs, driver and limits with which a supervisor starts an MPS control daemon."""

    driver_root: str
    """As the supervisor sees it."""
    library_dir: str
    uuids: tuple[str, ...]
    commands: tuple[str, ...]
    multi_user: bool


class MpsFolder:
    """The files of one MPS control daemon, and the means to send it commands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec = path / "order.json"
        self.order = self.spec  # The released name.
        self.status = path / "status"
        self.lock = path / "lock"
        self.pipe = path / "pipe"
        self.log = path / "log"
        self.shm = path / "shm"

    def said(self) -> str:
        """Return the supervisor's status: READY, an error, or an empty string if none yet."""
        with suppress(OSError):
            return self.status.read_text(errors="replace")
        return ""

    def has_supervisor(self) -> bool:
        with suppress(FileNotFoundError), open(self.lock) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)
        return False

    has_keeper = has_supervisor  # The released name.

    @contextmanager
    def environment(self) -> Iterator[dict[str, str]]:
        """Yield the variables that point MPS programs at this folder.

        A path too long for a socket is replaced by one through /proc and a descriptor. That is a
        last resort: an MPS server runs as its client's user, and only root may follow such a path.
        """
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            short = str(self.path)
            if len(os.fsencode(short)) > _LONGEST_FOLDER:
                short = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
            yield {
                "CUDA_MPS_PIPE_DIRECTORY": f"{short}/pipe",
                "CUDA_MPS_LOG_DIRECTORY": f"{short}/log",
            }
        finally:
            os.close(descriptor)

    def tell(self, tools: Tools, files: DriverFiles, command: str, deadline: Deadline) -> str:
        with self.environment() as env:
            return tools.run(files, [CONTROL], deadline, f"{command}\n", env)

    def confirm(self, tools: Tools, files: DriverFiles, command: str, deadline: Deadline) -> None:
        """Read back what a `set_` command has set. The daemon ignores a value that it refuses."""
        setting, _, wanted = command.removeprefix("set_").rpartition(" ")
        found = self.tell(tools, files, f"get_{setting}", deadline).strip()
        if found.removesuffix(".0") not in (wanted, _in_whole_gibibytes(wanted)):
            raise PluginError(
                f"the MPS daemon refuses `{command}`, and has {found or 'no limit'} instead; "
                "change that limit in mpsConfig, or remove it"
            )

    def ping(self, tools: Tools, files: DriverFiles, deadline: Deadline) -> None:
        self.tell(tools, files, "get_default_active_thread_percentage", deadline)


def _in_whole_gibibytes(amount: str) -> str:
    """Format a memory limit as the daemon shows it: from 1024M on, rounded down to G."""
    mebibytes = int(amount.removesuffix("M"))
    return f"{mebibytes // 1024}G" if amount.endswith("M") and mebibytes >= 1024 else amount
