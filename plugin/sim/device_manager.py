"""Simulates the kubelet's side of the device-plugin and pod-resources APIs."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from plugin.kubelet import device_plugin, pod_resources
from plugin.kubelet.server import SocketServer, Stub, dial, handler
from plugin.model.errors import PluginError
from protos import deviceplugin_pb2 as pb
from protos import podresources_pb2 as pods_pb


class DeviceManager:
    """The simulated kubelet's device manager, which registers plugins and allocates devices."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "device-plugins"
        registration = handler(pb.DESCRIPTOR.services_by_name["Registration"], self)
        self.server = SocketServer(self.folder / "kubelet.sock", [registration], threads=4)
        lister = handler(pod_resources.SERVICE, self)
        self.pod_resources = SocketServer(folder / "pod-resources.sock", [lister], threads=4)
        self.devices: dict[str, dict[str, pb.Device]] = {}
        """Devices by resource and id, for as long as their plugin is connected."""
        self.pods: dict[str, tuple[str, list[str]]] = {}
        """Each pod's resource and device ids. A pod ends by being removed from here."""
        self.claims: dict[str, str] = {}
        """The ResourceClaim of each pod that has one."""
        self._channels: dict[str, grpc.Channel] = {}
        """The channel to the plugin that registered each resource last."""
        self._dialled: list[grpc.Channel] = []

    def start(self) -> None:
        """Start or restart. As a kubelet does, it first deletes every plugin's socket."""
        self.stop()
        for socket in self.folder.glob("*.sock"):
            socket.unlink(missing_ok=True)  # Its plugin may have removed it meanwhile.
        self.pod_resources.start()
        os.utime(self.pod_resources.path, (0, 0))  # Unlike a real one, it knows its pods at once.
        self.server.start()

    def stop(self) -> None:
        self.server.stop(0)
        self.pod_resources.stop(0)
        self._channels, self.devices = {}, {}
        while self._dialled:
            self._dialled.pop().close()

    def healthy(self) -> dict[str, list[str]]:
        """The ids that can be allocated, by resource."""
        return {
            resource: [name for name, device in devices.items() if device.health == "Healthy"]
            for resource, devices in list(self.devices.items())
            if devices
        }

    def prefer(self, resource: str, size: int, required: tuple[str, ...] = ()) -> list[str]:
        taken = {name for _, ids in self.pods.values() for name in ids}
        free = [name for name in self.healthy()[resource] if name not in taken]
        choice = pb.Choice(available=free, required=required, size=size)
        request = pb.PreferredAllocationRequest(container_requests=[choice])
        return list(
            self._call(resource, "GetPreferredAllocation", request).container_responses[0].ids
        )

    def allocate(self, pod: str, resource: str, *ids: str) -> pb.ContainerEdits:
        request = pb.AllocateRequest(container_requests=[pb.DeviceIds(ids=ids)])
        edits: pb.ContainerEdits = self._call(resource, "Allocate", request).container_responses[0]
        self.pods[pod] = resource, list(ids)
        return edits

    def Register(self, request: pb.RegisterRequest, _context: grpc.ServicerContext) -> pb.Empty:
        channel = self._channels[request.resource_name] = dial(self.folder / request.endpoint)
        self._dialled.append(channel)
        self._call(request.resource_name, "GetDevicePluginOptions", pb.Empty())
        threading.Thread(
            target=self._listen, args=[request.resource_name, channel], daemon=True
        ).start()
        return pb.Empty()

    def List(self, _request: pods_pb.Nothing, _context: grpc.ServicerContext) -> pods_pb.Pods:
        answer = pods_pb.Pods()
        for name, (resource, ids) in list(self.pods.items()):
            container = answer.pods.add(name=name, namespace="default").containers.add()
            container.devices.add(resource_name=resource, ids=ids)
        for name, claim in list(self.claims.items()):
            container = answer.pods.add(name=name, namespace="default").containers.add()
            container.claims.add(name=claim, namespace="default")
        return answer

    def GetAllocatableResources(
        self, _request: pods_pb.Nothing, _context: grpc.ServicerContext
    ) -> pods_pb.Allocatable:
        listed = [pods_pb.Devices(resource_name=r, ids=ids) for r, ids in self.healthy().items()]
        return pods_pb.Allocatable(devices=listed)

    def _listen(self, resource: str, channel: grpc.Channel) -> None:
        """Follow ListAndWatch. As in a kubelet, any stream's end drops the latest plugin."""
        channels, devices = self._channels, self.devices
        with suppress(grpc.RpcError, ValueError):
            for listing in Stub(channel, device_plugin.SERVICE).ListAndWatch(pb.Empty()):
                devices[resource] = {device.id: device for device in listing.devices}
        if latest := channels.pop(resource, None):
            devices.pop(resource, None)
            latest.close()

    def _call(self, resource: str, method: str, request: object) -> Any:
        try:
            return getattr(Stub(self._channels[resource], device_plugin.SERVICE), method)(
                request, timeout=30
            )
        except grpc.RpcError as error:
            raise PluginError(error.details()) from error
