"""The socket through which the commands reach the daemon."""

import socket

import msgspec

from plugin.daemon.core import Core
from plugin.daemon.report import describe
from plugin.health.faults import clear_faults
from plugin.host.instance import CONTROL_SOCKET
from plugin.model.errors import PluginError
from plugin.runtime.http import HttpServer, Reply, text
from plugin.runtime.status import Problem


class ControlSocket:
    """Serves `GET /report` and `POST /health/clear` on `ctl.sock`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._path = core.settings.current.data_dir / CONTROL_SOCKET
        self._is_ours = False

    def maintain(self) -> None:
        """Make the socket, if it is missing."""
        if self._is_ours and self._path.exists():
            return
        listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)
            listener.bind(str(self._path))
            self._path.chmod(0o600)
            listener.listen()
        except OSError as error:
            listener.close()
            message = f"cannot listen on {self._path}: {error}; check the disk"
            self._core.status.report("control", Problem("PortUnavailable", message))
            return
        HttpServer(
            listener, {"GET /report": self._report, "POST /health/clear": self._clear}
        ).start()
        self._core.status.report("control")
        self._is_ours = True

    def _report(self, _body: bytes) -> Reply:
        self._core.inventory.try_scan(1)
        return Reply(200, msgspec.json.encode(describe(self._core, live=True)), "application/json")

    def _clear(self, body: bytes) -> Reply:
        try:
            cleared = clear_faults(self._core.gpus, msgspec.json.decode(body, type=list[str]))
        except (PluginError, msgspec.DecodeError) as error:
            return text(400, str(error))
        self._core.inventory.try_scan(1)
        return Reply(200, msgspec.json.encode(cleared), "application/json")
