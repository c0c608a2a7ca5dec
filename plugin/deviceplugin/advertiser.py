"""Keeps one device plugin served and registered for each resource on offer."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import grpc

from plugin.config.settings import DevicePluginSettings
from plugin.deviceplugin.allocator import Allocator
from plugin.deviceplugin.resources import Resource
from plugin.deviceplugin.service import ALLOCATE_SECONDS, OPTIONS, SERVICE, DevicePluginService
from plugin.host.driver import Stamp, stamp
from plugin.host.instance import is_served
from plugin.kubelet.pod_resources import PodResources
from plugin.kubelet.server import SocketServer, Stub, dial, handler
from plugin.model.errors import Busy, PluginError
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop, in_parallel
from plugin.runtime.timing import Backoff, Clock, Deadline
from protos import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

_CALL_BACK_SECONDS = 5.0
_HANG_UP_SECONDS = 0.5
_AUDIT_SECONDS = 5.0


class _Plugin:
    """One resource's service and socket, and the state of its registration."""

    def __init__(self, service: DevicePluginService, socket: Path) -> None:
        self.service = service
        self.server = SocketServer(socket, [handler(SERVICE, service)], threads=16)
        self.kubelet: Stamp = None
        """The kubelet's socket, as it was when we registered."""
        self.grace = Deadline(0)
        """Until then the kubelet may not yet have seen that we registered or hung up."""
        self.audit = Deadline(0)
        """When to next ask the kubelet whether it still has the resource."""

    def stop(self) -> None:
        self.service.close()
        self.server.stop(ALLOCATE_SECONDS + 1)


class Advertiser:
    """Starts and stops the plugins, and registers each again whenever the kubelet loses it."""

    def __init__(
        self,
        allocator: Allocator,
        settings: DevicePluginSettings,
        pod_resources: PodResources,
        on_registered: Callable[[], None],
        status: Status,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._allocator = allocator
        self._folder = settings.device_plugin_dir
        self._kubelet_socket = settings.kubelet_socket
        self._pod_resources = pod_resources
        self._on_registered = on_registered
        self._status = status
        self._plugins: dict[str, _Plugin] = {}
        self._serving = threading.Lock()
        self._backoff = Backoff(0.02, 1.0)
        self._loop = Loop("advertiser", self._reconcile)

    def wake(self) -> None:
        self._loop.wake()

    def maintain(self) -> None:
        self._loop.wake()

    def start(self) -> None:
        self._reconcile()
        self._loop.start()

    def watched_paths(self) -> list[str]:
        return [str(self._folder / "kubelet.sock")] if self._plugins else []

    def ping(self) -> None:
        for plugin in list(self._plugins.values()):
            plugin.server.ping(SERVICE, "GetDevicePluginOptions")

    def stop(self) -> None:
        self._serving.acquire()  # For good.
        in_parallel(_Plugin.stop, self._plugins.values())

    def _reconcile(self) -> float | None:
        with self._serving:
            resources, problems = self._allocator.offer()
            served_before = bool(self._plugins)
            for name in self._plugins.keys() - resources.keys():
                plugin = self._plugins.pop(name)
                if plugin.server.is_reachable:  # Or its devices would linger as unhealthy.
                    plugin.service.advertise(Resource({}))
                plugin.stop()
            problems += filter(None, (self._ensure_served(*item) for item in resources.items()))
            # A rival's specs have the same file names.
            rival = any(problem.reason == "RivalPlugin" for problem in problems)
            if (resources or served_before) and not rival:
                try:
                    self._allocator.update_specs()
                except PluginError as error:
                    problems.append(Problem("SpecNotWritten", str(error), blocking=True))
        self._status.report("device-plugin", *problems)
        if any(problem.blocking for problem in problems):
            return self._backoff.next()
        self._backoff.reset()
        return None

    def _ensure_served(self, name: str, resource: Resource) -> Problem | None:
        try:
            if name not in self._plugins:
                socket = self._folder / f"nvidia-{name.partition('/')[2]}.sock"
                service = DevicePluginService(name, self._allocator, self.wake)
                self._plugins[name] = _Plugin(service, socket)
            if self._serve(name, resource, self._plugins[name]):
                return None
        except Busy as error:
            return Problem("RivalPlugin", f"cannot serve {name}: {error}", blocking=True)
        except PluginError as error:
            return Problem("NotRegistered", f"cannot serve {name}: {error}", blocking=True)
        message = f"the kubelet has not asked for the devices of {name} yet"
        return Problem("NotRegistered", message, blocking=True, expected=True)

    def _serve(self, name: str, resource: Resource, plugin: _Plugin) -> bool:
        """Do whatever is missing, and say whether the kubelet is listening.

        When any stream of a resource ends, the kubelet drops the plugin that registered it last.
        So a stream that a rival has displaced stays open, and silent.
        """
        server, service = plugin.server, plugin.service
        if not server.is_reachable and is_served(server.path):
            raise Busy(
                f"another plugin is serving on {server.path}; stop it, and we will take over"
            )
        if service.advertise(resource):
            plugin.audit = Deadline(_AUDIT_SECONDS, self._clock)
        if self._kubelet_socket is None:
            if not server.is_reachable:
                server.start()
            return True

        kubelet = stamp(str(self._kubelet_socket))
        if kubelet == plugin.kubelet and service.streams:
            if server.is_reachable and not self._is_dropped(name, resource, plugin):
                plugin.grace = Deadline(0)
                return True
            server.stop(0)
            plugin.grace = Deadline(_HANG_UP_SECONDS, self._clock)
        if kubelet == plugin.kubelet and not plugin.grace.expired:
            return False
        if service.streams:  # An earlier kubelet's.
            server.stop(0)
        self._register(name, plugin, self._kubelet_socket)
        plugin.kubelet = kubelet
        plugin.grace, plugin.audit = (
            Deadline(_CALL_BACK_SECONDS, self._clock),
            Deadline(_AUDIT_SECONDS, self._clock),
        )
        return bool(service.streams)

    def _is_dropped(self, name: str, resource: Resource, plugin: _Plugin) -> bool:
        """A rival that came and went takes the resource with it, and our stream shows nothing."""
        if not plugin.audit.expired or not any(unit.healthy for unit in resource.units.values()):
            return False
        plugin.audit = Deadline(_AUDIT_SECONDS, self._clock)
        served = self._pod_resources.served_resources()
        return served is not None and name not in served

    def _register(self, name: str, plugin: _Plugin, kubelet_socket: Path) -> None:
        if not is_served(kubelet_socket):
            raise PluginError(
                f"nothing listens on {kubelet_socket}; start the kubelet, or set --kubelet-socket"
            )
        if name in (self._pod_resources.served_resources() or ()):
            plugin.server.stop(0)
            raise Busy("another plugin has registered it; stop that one, and we will take over")
        if not plugin.server.is_reachable:  # Each new socket is an event that wakes us again.
            plugin.server.start()
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=plugin.server.path.name, resource_name=name, options=OPTIONS
        )
        try:
            with dial(kubelet_socket) as channel:
                registration = pb.DESCRIPTOR.services_by_name["Registration"]
                Stub(channel, registration).Register(request, timeout=10)
        except grpc.RpcError as error:
            raise PluginError(f"the kubelet did not register us: {error.details()}") from error
        self._on_registered()
        log.info("registered %s with the kubelet", name)
