"""The device-plugin service of one resource."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence

import grpc

from plugin.deviceplugin.allocator import Allocator
from plugin.deviceplugin.resources import Resource, Unit
from plugin.deviceplugin.responses import ContainerResponse
from plugin.model.errors import PluginError
from plugin.runtime import logs
from plugin.runtime.timing import Deadline, retry
from protos import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
OPTIONS = pb.DevicePluginOptions(get_preferred_allocation_available=True)
ALLOCATE_SECONDS = 10.0  # The kubelet admits no other pod meanwhile.


class DevicePluginService:
    """Streams the resource's devices to the kubelet, and passes its requests to the allocator."""

    def __init__(self, name: str, allocator: Allocator, on_stream: Callable[[], None]) -> None:
        self._name = name
        self._allocator = allocator
        self._on_stream = on_stream
        self._changed = threading.Condition()
        self._listing = pb.ListAndWatchResponse()
        self._resource: Resource | None = None
        self._closing = False
        self._allocating = 0
        self.streams = 0
        """How many callers are listening. The kubelet is one for as long as it knows us."""

    def advertise(self, resource: Resource) -> bool:
        """Returns whether that is news."""
        if resource is self._resource:
            return False
        self._resource = resource
        listing = pb.ListAndWatchResponse(
            devices=[_device(*item) for item in resource.units.items()]
        )
        with self._changed:
            if news := listing != self._listing:
                self._listing = listing
                self._changed.notify_all()
        return news

    def close(self) -> None:
        """End the streams, but not during an Allocate: the kubelet would hang up on that too."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def GetDevicePluginOptions(
        self, _request: pb.Empty, _context: grpc.ServicerContext
    ) -> pb.DevicePluginOptions:
        return OPTIONS

    def ListAndWatch(
        self, _request: pb.Empty, context: grpc.ServicerContext
    ) -> Iterator[pb.ListAndWatchResponse]:
        _count_call(context, self._count_stream)
        sent = None
        while True:
            with self._changed:
                while self._listing is sent and context.is_active():
                    if self._closing and not self._allocating:
                        return
                    self._changed.wait()
                sent = self._listing
            if not context.is_active():
                return
            yield sent

    def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, _context: grpc.ServicerContext
    ) -> pb.PreferredAllocationResponse:
        choices = (
            self._allocator.prefer(self._name, choice.available, choice.required, choice.size)
            for choice in request.container_requests
        )
        return pb.PreferredAllocationResponse(container_responses=[{"ids": ids} for ids in choices])

    def Allocate(
        self, request: pb.AllocateRequest, context: grpc.ServicerContext
    ) -> pb.AllocateResponse:
        _count_call(context, self._count_allocation)
        deadline = Deadline(min(context.time_remaining(), ALLOCATE_SECONDS))

        def allocate(ids: Sequence[str]) -> pb.ContainerEdits:
            response = retry(lambda: self._allocator.allocate(self._name, ids, deadline), deadline)
            log.info("allocated %s", ", ".join(ids))
            return _edits(response)

        with logs.context(resource=self._name):
            try:
                answers = [allocate(container.ids) for container in request.container_requests]
            except PluginError as error:
                log.warning("cannot allocate: %s", error)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{self._name}: {error}")
        return pb.AllocateResponse(container_responses=answers)

    def _count_stream(self, change: int) -> None:
        with self._changed:
            self.streams += change
            self._changed.notify_all()
        self._on_stream()

    def _count_allocation(self, change: int) -> None:
        with self._changed:
            self._allocating += change
            self._changed.notify_all()


def _count_call(context: grpc.ServicerContext, count: Callable[[int], None]) -> None:
    count(+1)
    if not context.add_callback(lambda: count(-1)):
        count(-1)


def _device(name: str, unit: Unit) -> pb.Device:
    numa = unit.gpu.card.numa_node
    topology = None if numa is None else pb.TopologyInfo(nodes=[pb.NumaNode(id=numa)])
    return pb.Device(id=name, health="Healthy" if unit.healthy else "Unhealthy", topology=topology)


def _edits(response: ContainerResponse) -> pb.ContainerEdits:
    return pb.ContainerEdits(
        envs=response.env,
        mounts=[
            pb.Mount(container_path=path, host_path=source, read_only=True)
            for path, source in response.mounts.items()
        ],
        devices=[
            pb.DeviceSpec(container_path=path, host_path=source, permissions="rw")
            for path, source in response.nodes.items()
        ],
        annotations=response.annotations,
        cdi_devices=[pb.CdiDevice(name=name) for name in response.cdi_ids],
    )
