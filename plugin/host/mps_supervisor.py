"""Keeps one MPS control daemon running. `python -m plugin.host.mps_keeper FOLDER` starts it.

It runs apart from the plugin, in a pod or a session of its own, so that the daemon outlives it.
"""

import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from cdi.driver_files import DriverFiles, scan_driver
from cdi.files import write_atomically
from cdi.root import Root
from plugin.host.instance import try_lock
from plugin.host.mps import CONTROL, READY, MpsFolder, MpsSpec
from plugin.host.tools import Tools
from plugin.model.errors import PluginError
from plugin.runtime.signals import stop_signal
from plugin.runtime.timing import Deadline

_POLL_SECONDS = 0.2
_START_SECONDS = 20.0
_QUIT_SECONDS = 5.0


def supervise(folder: MpsFolder, tools: Tools, stopping: threading.Event) -> None:
    """Run the daemon while its spec exists, and restart it if it dies. Raises if a start fails."""
    while folder.spec.exists() and not stopping.is_set():
        spec = msgspec.json.decode(folder.spec.read_bytes(), type=MpsSpec)
        files = scan_driver(Root(spec.driver_root, spec.driver_root), [spec.library_dir])
        if files is None:
            raise PluginError("the driver's files are missing")
        with folder.environment() as env, open(folder.log / "output", "w") as output:
            # Not the short -M, which driver 555 refuses.
            flags = ["-f", "-multiuser-server"] if spec.multi_user else ["-f"]
            daemon = subprocess.Popen(
                [tools.program(files, CONTROL), *flags],
                env=os.environ
                | tools.environment(files)
                | env
                | {"CUDA_VISIBLE_DEVICES": ",".join(spec.uuids)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                _await_answer(folder, tools, files, daemon, spec.multi_user)
                for command in spec.commands:
                    folder.tell(tools, files, command, Deadline(_START_SECONDS))
                write_atomically(folder.status, READY.encode())
                while (
                    not stopping.wait(_POLL_SECONDS)
                    and daemon.poll() is None
                    and folder.spec.exists()
                ):
                    pass
            finally:
                folder.status.unlink(missing_ok=True)
                _stop(folder, tools, files, daemon)


def _await_answer(
    folder: MpsFolder,
    tools: Tools,
    files: DriverFiles,
    daemon: "subprocess.Popen[bytes]",
    multi_user: bool,
) -> None:
    deadline = Deadline(_START_SECONDS)
    while not deadline.expired and folder.spec.exists():
        with suppress(subprocess.TimeoutExpired):
            status = daemon.wait(0.05)
            paths = (folder.log / "control.log", folder.log / "output")
            logs = (path.read_text(errors="replace") for path in paths if path.exists())
            last_line = "\n".join(logs).strip().rpartition("\n")[2]
            # A release that lacks an option takes itself for a client.
            if multi_user and "Cannot find MPS control daemon" in last_line:
                raise PluginError(
                    f"multiUser needs driver 555 or later, and {CONTROL} of {files.version} lacks "
                    "it; upgrade the driver, or remove multiUser"
                )
            raise PluginError(f"{CONTROL} exited with status {status}: {last_line}")
        with suppress(PluginError):
            return folder.ping(tools, files, deadline)
    raise PluginError(f"{CONTROL} does not answer")


def _stop(
    folder: MpsFolder, tools: Tools, files: DriverFiles, daemon: "subprocess.Popen[bytes]"
) -> None:
    deadline = Deadline(_QUIT_SECONDS)
    with suppress(PluginError, OSError, subprocess.TimeoutExpired):
        if daemon.poll() is None:
            folder.tell(tools, files, "quit", deadline)
            daemon.wait(deadline.remaining)
    with suppress(ProcessLookupError):  # Its servers too, which wait for clients that linger.
        os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()


def main(folder: MpsFolder) -> str | None:
    stopping = stop_signal()
    with suppress(FileNotFoundError), open(folder.lock, "a") as lock:  # The folder may be deleted.
        while not try_lock(lock.fileno()):  # An earlier supervisor may still be stopping.
            if stopping.wait(_POLL_SECONDS):
                return None
        with tempfile.TemporaryDirectory() as links:
            os.chmod(links, 0o755)  # A server runs as its client's user.
            try:
                supervise(folder, Tools(Path(links, "driver")), stopping)
            except (PluginError, OSError) as error:
                if folder.spec.exists():
                    write_atomically(folder.status, str(error).encode(errors="replace"))
                    return str(error)
    return None
