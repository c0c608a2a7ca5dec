"""Serves one driver: its sockets for the kubelet, and its ResourceSlices."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from plugin.dra.driver import Driver
from plugin.dra.health import HealthService
from plugin.dra.publisher import Publisher
from plugin.dra.registration import Registration
from plugin.dra.resource_api import ResourceApi
from plugin.dra.service import DraService
from plugin.dra.slices import Features
from plugin.runtime.status import Status
from plugin.runtime.timing import Clock, monotonic


class DraPlugin:
    """A DRA kubelet plugin. The driver's devices form one pool, which is named after the node."""

    def __init__(
        self,
        driver: Driver,
        *,
        node: str,
        resources: ResourceApi,
        registry_dir: Path,
        data_dir: Path,
        status: Status,
        health: Callable[[], Mapping[str, str]] | None = None,
        on_published: Callable[[Features], None] = lambda _features: None,
        clock: Clock = monotonic,
    ) -> None:
        """`health` gives what is wrong with each device, if anything; without it, none is reported.

        `on_published` is told which optional fields the API server has kept.
        """
        self._publisher = Publisher(driver, node, resources, status, on_published, clock)
        self._health = HealthService(health, node) if health else None
        service = DraService(driver, node)
        self._registration = Registration(
            driver.name, service, self._health, registry_dir, data_dir, status
        )
        self._serving = threading.Lock()
        self._is_stopped = False

    def start(self) -> None:
        self.maintain()  # The sockets first: after a restart, pods are waiting for them.
        self._publisher.start()

    def wake(self) -> None:
        """The driver's devices, or their health, may have changed."""
        self._publisher.wake()
        if self._health:
            self._health.wake()

    def maintain(self) -> None:
        """Make the sockets, if they are missing. Call it when one of `watched_paths` changes."""
        with self._serving:
            if not self._is_stopped:
                self._registration.maintain()

    def watched_paths(self) -> list[str]:
        return self._registration.sockets

    def ping(self) -> None:
        self._registration.ping()

    def stop(self) -> None:
        """Finish the calls in flight. The slices stay."""
        with self._serving:
            self._is_stopped = True
        self._registration.stop()
