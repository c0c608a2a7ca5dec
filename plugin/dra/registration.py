"""Offers the DRA service to the kubelet, and keeps both sockets in place."""

import logging
from pathlib import Path

import grpc

from plugin.dra.health import VERSIONS as HEALTH_VERSIONS
from plugin.dra.health import HealthService
from plugin.dra.service import DRA_SERVICE, KUBELET_SECONDS, VERSIONS, DraService
from plugin.kubelet.server import SocketServer, handler
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem, Status
from protos import registration_pb2 as pb

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Registration"]


class Registration:
    """Owns the driver's two sockets: the one that the kubelet finds, and the one that it calls."""

    def __init__(
        self,
        driver: str,
        dra: DraService,
        health: HealthService | None,
        registry_dir: Path,
        data_dir: Path,
        status: Status,
    ) -> None:
        self._driver = driver
        self._source = f"{driver} registration"
        self._status = status
        self._health = health
        handlers = dra.handlers() + (health.handlers() if health else [])
        self._dra = SocketServer(data_dir / "dra.sock", handlers, threads=256)
        # With threads of its own, GetInfo is answered within its one second even when every claim
        # is waiting.
        socket = registry_dir / f"{driver}-reg.sock"
        self._own = SocketServer(socket, [handler(SERVICE, self)], threads=2, contested=False)
        self._not_registered("the kubelet has not been offered our socket yet", expected=True)

    @property
    def sockets(self) -> list[str]:
        return [str(self._dra.path), str(self._own.path)]

    def maintain(self) -> None:
        """Make whichever socket is missing. A new registration socket is what tells the kubelet."""
        if self._dra.is_reachable and self._own.is_reachable:
            return
        try:
            if not self._dra.is_reachable:
                self._dra.start()
            self._own.stop(0)
            self._not_registered(
                f"the kubelet has not called {self._own.path}; if this lasts, check that "
                "--kubelet-registrar-directory-path is its plugins_registry folder",
                expected=True,
            )
            self._own.start()
        except PluginError as error:
            self._not_registered(str(error))

    def ping(self) -> None:
        self._own.ping(SERVICE, "GetInfo")
        self._dra.ping(DRA_SERVICE, "NodePrepareResources")

    def stop(self) -> None:
        self._own.stop(1)
        if self._health:
            self._health.close()
        self._dra.stop(KUBELET_SECONDS)

    def GetInfo(self, _request: pb.InfoRequest, _context: grpc.ServicerContext) -> pb.PluginInfo:
        return pb.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=str(self._dra.path),
            supported_versions=VERSIONS + (HEALTH_VERSIONS if self._health else ()),
        )

    def NotifyRegistrationStatus(
        self, request: pb.RegistrationStatus, _context: grpc.ServicerContext
    ) -> pb.RegistrationStatusResponse:
        if request.plugin_registered:
            log.info("registered with the kubelet")
            self._status.report(self._source)
        else:
            self._not_registered(f"the kubelet refused to register us: {request.error}")
        return pb.RegistrationStatusResponse()

    def _not_registered(self, message: str, *, expected: bool = False) -> None:
        problem = Problem("NotRegistered", message, blocking=True, expected=expected)
        self._status.report(self._source, problem)
