"""The DRA health stream, by which a device's health reaches the status of its pod."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping

import grpc

from plugin.kubelet.server import handler
from protos import health_v1_pb2
from protos import health_v1alpha1_pb2 as pb

VERSIONS = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
_REPEAT_SECONDS = 12.0  # After 30 s of silence, the kubelet takes every device for unknown.


class HealthService:
    """Sends every device's health whenever it is woken, and often enough in between."""

    def __init__(self, faults: Callable[[], Mapping[str, str]], pool: str) -> None:
        """`faults` gives what is wrong with each device, or an empty text."""
        self._faults = faults
        self._wakes = 0
        self._pool = pool
        self._changed = threading.Condition()
        self._closed = False

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        files = (pb.DESCRIPTOR, health_v1_pb2.DESCRIPTOR)
        return [handler(file.services_by_name["DRAResourceHealth"], self) for file in files]

    def wake(self) -> None:
        with self._changed:
            self._wakes += 1
            self._changed.notify_all()

    def close(self) -> None:
        """End the streams, which a server that is stopping would wait for."""
        self._closed = True
        self.wake()

    def NodeWatchResources(
        self, _request: pb.WatchRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.Report]:
        context.add_callback(self.wake)
        faults: dict[str, str] = {}
        wakes = None
        while True:
            with self._changed:
                if wakes == self._wakes:
                    self._changed.wait(_REPEAT_SECONDS)
                wakes = self._wakes
            if self._closed or not context.is_active():
                return
            # A pod may still have a device that has gone.
            faults = {**dict.fromkeys(faults, "it no longer exists"), **self._faults()}
            yield pb.Report(devices=[self._health(*item) for item in faults.items()])

    def _health(self, name: str, fault: str) -> pb.DeviceHealth:
        return pb.DeviceHealth(
            device=pb.DeviceName(pool_name=self._pool, device_name=name),
            health=pb.UNHEALTHY if fault else pb.HEALTHY,
            last_updated_time=int(time.time()),
            message=fault,
        )
