"""Simulates the kubelet's side of plugin registration, DRA and the health stream."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from plugin.kubelet.server import Stub, dial
from plugin.model.claim_ref import ClaimRef
from plugin.runtime.threads import spawn
from protos import dra_v1_pb2, dra_v1beta1_pb2, health_v1_pb2, health_v1alpha1_pb2, registration_pb2

_SERVICES = {"v1.DRAPlugin": dra_v1_pb2, "v1beta1.DRAPlugin": dra_v1beta1_pb2}
_HEALTH = {"v1": health_v1_pb2, "v1alpha1": health_v1alpha1_pb2}


class Kubelet:
    """A simulated kubelet, which calls a DRA plugin over its real gRPC sockets."""

    def __init__(self, registry_dir: Path) -> None:
        self._registry_dir = registry_dir
        self.version = "v1.DRAPlugin"
        self.info = registration_pb2.PluginInfo()

    def register(self, *, error: str = "") -> bool:
        """Shake hands with a plugin, if one answers in the registry folder."""
        for socket in self._registry_dir.glob("*.sock"):
            with dial(socket) as channel:
                stub = Stub(channel, registration_pb2.DESCRIPTOR.services_by_name["Registration"])
                status = registration_pb2.RegistrationStatus(
                    plugin_registered=not error, error=error
                )
                try:
                    self.info = stub.GetInfo(registration_pb2.InfoRequest(), timeout=5)
                    stub.NotifyRegistrationStatus(status, timeout=5)
                except grpc.RpcError:
                    continue
                return self.version in self.info.supported_versions
        return False

    def prepare(
        self, *claims: ClaimRef, timeout: float = 45
    ) -> dict[str, dra_v1_pb2.NodePrepareResourceResponse]:
        return self._call("NodePrepareResources", claims, timeout)

    def unprepare(
        self, *claims: ClaimRef, timeout: float = 45
    ) -> dict[str, dra_v1_pb2.NodeUnprepareResourceResponse]:
        return self._call("NodeUnprepareResources", claims, timeout)

    @contextmanager
    def health(self, version: str = "v1alpha1") -> Iterator[list[health_v1alpha1_pb2.Report]]:
        """Listen to the health stream. The list grows with each report."""
        reports: list[health_v1alpha1_pb2.Report] = []
        service = _HEALTH[version].DESCRIPTOR.services_by_name["DRAResourceHealth"]
        with dial(self.info.endpoint) as channel:
            stream = Stub(channel, service).NodeWatchResources(health_v1alpha1_pb2.WatchRequest())

            def listen() -> None:
                with suppress(grpc.RpcError):
                    while (report := next(stream, None)) is not None:
                        reports.append(report)

            spawn("health-stream", listen)
            yield reports

    def _call(self, method: str, claims: tuple[ClaimRef, ...], timeout: float) -> dict[str, Any]:
        listed = [{"namespace": c.namespace, "name": c.name, "uid": c.uid} for c in claims]
        request = getattr(dra_v1_pb2, f"{method}Request")(claims=listed)
        with dial(self.info.endpoint) as channel:
            stub = Stub(channel, _SERVICES[self.version].DESCRIPTOR.services_by_name["DRAPlugin"])
            return dict(getattr(stub, method)(request, timeout=timeout).claims)
