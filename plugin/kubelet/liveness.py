"""The gRPC liveness probe. It asks whether the process serves, and nothing about GPUs.

Its server is the only asynchronous one: a synchronous server wakes five times a second for nothing.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from grpc_health.v1 import health_pb2 as pb

from plugin.kubelet.server import handler
from plugin.runtime.threads import spawn

log = logging.getLogger(__name__)


class Liveness:
    """Serves `grpc.health.v1.Health`."""

    def __init__(self, ping: Callable[[], None]) -> None:
        """`ping` calls our own services, and raises RpcError if one does not answer."""
        self._ping = ping
        self._pool = ThreadPoolExecutor(2)

    def start(self, port: int) -> None:
        """Raises OSError if the port is not to be had."""
        bound: Future[int] = Future()
        spawn("liveness", lambda: asyncio.run(self._serve(port, bound)))
        log.info("serving the liveness probe on port %d", bound.result())

    async def _serve(self, port: int, bound: Future[int]) -> None:
        service = pb.DESCRIPTOR.services_by_name["Health"]
        handlers = [handler(service, SimpleNamespace(Check=self._check))]
        # With SO_REUSEPORT, a second instance would answer some of the first one's probes.
        server = grpc.aio.server(handlers=handlers, options=[("grpc.so_reuseport", 0)])
        try:
            port = server.add_insecure_port(f"[::]:{port}")
        except RuntimeError:
            bound.set_exception(OSError("the port is in use or needs root"))
            return
        await server.start()
        bound.set_result(port)
        await server.wait_for_termination()

    async def _check(
        self,
        request: pb.HealthCheckRequest,
        context: "grpc.aio.ServicerContext[pb.HealthCheckRequest, pb.HealthCheckResponse]",
    ) -> pb.HealthCheckResponse:
        if request.service not in ("", "liveness"):
            await context.abort(grpc.StatusCode.NOT_FOUND, "ask for the service `liveness`")
        try:
            await asyncio.wrap_future(self._pool.submit(self._ping))
        except grpc.RpcError as error:
            log.error("our own socket does not answer: %s", error.code())
            return pb.HealthCheckResponse(status=pb.HealthCheckResponse.NOT_SERVING)
        return pb.HealthCheckResponse(status=pb.HealthCheckResponse.SERVING)
