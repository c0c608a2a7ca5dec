"""The gRPC liveness probe. It asks whether the process serves, and nothing about GPUs."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from grpc_health.v1 import health_pb2 as pb

from plugin.kubelet.server import handler

log = logging.getLogger(__name__)


class Liveness:
    def __init__(self) -> None:
        self.checks: list[Callable[[], object]] = []
        """Each calls one of our own services, and raises RpcError if that does not answer."""

    def start(self, port: int) -> None:
        """Raises OSError if the port is not to be had."""
        service = pb.DESCRIPTOR.services_by_name["Health"]
        handlers = [handler(service, SimpleNamespace(Check=self._check))]
        # With SO_REUSEPORT, a second instance would answer some of the first one's probes.
        self._server = grpc.server(
            ThreadPoolExecutor(2), handlers, None, [("grpc.so_reuseport", 0)]
        )
        try:
            port = self._server.add_insecure_port(f"[::]:{port}")
        except RuntimeError as error:
            raise OSError("the port is in use or needs root") from error
        self._server.start()
        log.info("serving the liveness probe on port %d", port)

    def _check(
        self, request: pb.HealthCheckRequest, context: grpc.ServicerContext
    ) -> pb.HealthCheckResponse:
        if request.service not in ("", "liveness"):
            context.abort(grpc.StatusCode.NOT_FOUND, "ask for the service `liveness`")
        try:
            for check in self.checks:
                check()
        except grpc.RpcError as error:
            log.error("our own socket does not answer: %s", error.code())
            return pb.HealthCheckResponse(status=pb.HealthCheckResponse.NOT_SERVING)
        return pb.HealthCheckResponse(status=pb.HealthCheckResponse.SERVING)
