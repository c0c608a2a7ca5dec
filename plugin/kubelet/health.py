"""The DRA health stream, by which a device's health reaches the status of its pod."""

import threading
import time
from collections.abc import Callable, Iterator

import grpc

from plugin.inventory.snapshot import Snapshot
from plugin.kubelet.server import handler
from plugin.model.roles import DRA
from protos import health_v1_pb2
from protos import health_v1alpha1_pb2 as pb

VERSIONS = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
_REPEAT_SECONDS = 12.0  # After 30 s of silence, the kubelet takes every device for unknown.


class HealthService:
    def __init__(self, snapshot: Callable[[], Snapshot], pool: str) -> None:
        self._snapshot = snapshot
        self._pool = pool
        self._changed = threading.Condition()
        self._closed = False

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        files = (pb.DESCRIPTOR, health_v1_pb2.DESCRIPTOR)
        return [handler(file.services_by_name["DRAResourceHealth"], self) for file in files]

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """End the streams, which a server that is stopping would wait for."""
        self._closed = True
        self.wake()

    def NodeWatchResources(
        self, _request: pb.WatchRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.Report]:
        context.add_callback(self.wake)
        seen: dict[str, str] = {}
        snapshot = None
        while True:
            with self._changed:
                if snapshot is self._snapshot() and not self._closed:
                    self._changed.wait(_REPEAT_SECONDS)
            if self._closed or not context.is_active():
                return
            snapshot = self._snapshot()
            yield pb.Report(devices=list(self._healths(snapshot, seen)))

    def _healths(self, snapshot: Snapshot, seen: dict[str, str]) -> Iterator[pb.DeviceHealth]:
        """A pod may still have a device that has gone, so `seen` keeps each one's address."""
        gpus = [
            gpu for gpu in snapshot.gpus.values() if gpu.role.api == DRA and not gpu.role.exclude
        ]
        faults = {d.name: str(gpu.verdict or gpu.reason) for gpu in gpus for d in gpu.devices}
        seen |= {device.name: device.address for gpu in gpus for device in gpu.devices}
        for name, address in seen.items():
            fault = faults.get(name, f"it no longer exists on {address}")
            yield pb.DeviceHealth(
                device=pb.DeviceName(pool_name=self._pool, device_name=name),
                health=pb.UNHEALTHY if fault else pb.HEALTHY,
                last_updated_time=int(time.time()),
                message=fault,
            )
