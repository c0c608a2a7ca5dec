"""The one loop that writes ResourceSlices. It writes the difference, and so nothing at rest."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from plugin.dra.driver import Driver
from plugin.dra.features import probe_features, without_dropped
from plugin.dra.resource_api import GROUP, ResourceApi
from plugin.dra.slices import Features, build_slices, needs_features
from plugin.kube.api import ApiError, Json
from plugin.kube.informer import Informer
from plugin.model.slice_device import SliceDevice
from plugin.runtime import metrics
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Clock, Deadline

log = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 2.0
"""How long a start waits for the driver, so as to publish once rather than device by device."""


class Publisher:
    """Keeps one driver's slices for this node as the driver's devices are now."""

    def __init__(
        self,
        driver: Driver,
        node: str,
        resources: ResourceApi,
        status: Status,
        on_published: Callable[[Features], None],
        clock: Clock,
    ) -> None:
        self._driver = driver
        self._node = node
        self._resources = resources
        self._api = resources.api
        self._report = partial(status.report, f"{driver.name} publisher")
        self._on_published = on_published
        self._loop = Loop("publisher", self.publish)
        selector = f"spec.nodeName={node},spec.driver={driver.name}"
        self._informer = Informer(
            self._api, self._discover_path, self.wake, field_selector=selector
        )
        self._features: Features | None = None
        self._backoff = Backoff(0.1, 20)
        self._built: tuple[object, dict[str, Json]] = None, {}
        self._in_step: object = None
        """The wanted and the stored slices, when they last needed no write."""
        self._discovery = Deadline(_DISCOVERY_SECONDS, clock)
        self._altered: dict[str, tuple[Json, Json]] = {}
        """Specs that the server stored otherwise than we sent them. Resending would not help."""
        starting = "the ResourceSlices are not published yet"
        self._report(Problem("NotPublished", starting, blocking=True, expected=True))

    def start(self) -> None:
        self.start_watch()
        self._loop.start()

    def start_watch(self) -> None:
        self._informer.start("slice-watch")

    def wake(self) -> None:
        self._loop.wake()

    def publish(self) -> float | None:
        """One pass of the loop. Returns the seconds after which another is needed, if one is."""
        if self._driver.is_discovering() and not self._discovery.expired:
            return self._discovery.remaining
        devices = self._driver.devices()
        stored = None
        try:
            if (stored := self._informer.items()) is None:
                return None
            version, features = self._resources.version(), self._features_for(devices)
            self._sync(self._slices(devices, version, features), stored)
        except ApiError as error:
            if error.status != 409:  # A conflict says only that the watch is about to bring news.
                metrics.publish_errors.inc()
                message = f"cannot publish ResourceSlices: {error}"
                self._report(Problem("NotPublished", message, blocking=True))
            return None if stored is None else self._backoff.next()  # The informer retries itself.
        self._backoff.reset()
        self._on_published(features)
        altered = (
            Problem("SliceAltered", f"the API server changed ResourceSlice {name} as it stored it")
            for name in self._altered
        )
        self._report(*altered)
        return None

    def _discover_path(self) -> str:
        self._features = None  # The server may have been restarted with other gates.
        self._resources.discover()
        return self._resources.slices_path()

    def _slices(
        self, devices: Sequence[SliceDevice], version: str, features: Features
    ) -> dict[str, Json]:
        """A claim wakes us several times, and seldom the slices, which can be large."""
        # Only without counters does it show whether a device exists yet.
        listed = [replace(d, exists=True) for d in devices] if features.counters else devices
        if (basis := (listed, version, features)) != self._built[0]:
            self._built = (
                basis,
                build_slices(devices, self._driver.name, self._node, version, features),
            )
        return self._built[1]

    def _features_for(self, devices: Sequence[SliceDevice]) -> Features:
        if (features := self._features) is None and needs_features(devices):
            self._features = features = probe_features(
                self._resources, self._driver.name, self._node
            )
        return features or Features()

    def _sync(self, wanted: dict[str, Json], stored: dict[str, Json]) -> None:
        if (wanted, stored) == self._in_step:  # Quick, since they are mostly the very same objects.
            return
        # A slice's pool cannot be changed, so one of another pool has to go first.
        for name in [name for name in stored if stored[name]["spec"]["pool"]["name"] != self._node]:
            self._delete(stored.pop(name))

        generation = max(
            (s["spec"]["pool"].get("generation", 0) for s in stored.values()), default=0
        )
        outdated = self._outdated(wanted, stored, generation)
        surplus = stored.keys() - wanted.keys()
        # Consumers take a generation as a whole, so any change that needs more than one write
        # gets a new one. Missing slices of an otherwise true generation are simply added.
        changed = surplus | (outdated.keys() & stored.keys())
        if not stored or (changed and len(surplus) + len(outdated) > 1):
            outdated = self._outdated(wanted, stored, generation + 1)

        for name, spec in outdated.items():
            self._write(name, spec, stored.get(name))
        for name in surplus:
            self._delete(stored[name])
        if outdated or surplus:
            devices = sum(len(spec.get("devices", ())) for spec in wanted.values())
            log.info("published %d devices in %d ResourceSlices", devices, len(wanted))
        else:
            self._in_step = wanted, stored

    def _outdated(
        self, wanted: dict[str, Json], stored: dict[str, Json], generation: int
    ) -> dict[str, Json]:
        outdated = {}
        for name, template in wanted.items():
            spec = template | {"pool": template["pool"] | {"generation": generation}}
            current = stored[name]["spec"] if name in stored else None
            if current != spec and self._altered.get(name) != (spec, current):
                outdated[name] = spec
        return outdated

    def _write(self, name: str, spec: Json, current: Json | None) -> None:
        path = self._resources.slices_path()
        body = {
            "apiVersion": f"{GROUP}/{self._resources.version()}",
            "kind": "ResourceSlice",
            "metadata": current["metadata"] if current else self._new_metadata(name),
            "spec": spec,
        }
        method, path = ("PUT", f"{path}/{name}") if current else ("POST", path)
        written = self._api.request(method, path, body)
        metrics.slice_writes.labels(method).inc()
        self._informer.note(written)
        self._altered.pop(name, None)
        if written["spec"] != spec:
            self._altered[name] = spec, written["spec"]
            if features := self._features:  # One of several servers may differ from the rest.
                self._features = without_dropped(features, spec, written["spec"])
                self.wake()

    def _new_metadata(self, name: str) -> Json:
        """The Node is read each time: a slice owned by an earlier one would be collected."""
        uid = self._api.request("GET", f"/api/v1/nodes/{self._node}")["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid}
        return {"name": name, "ownerReferences": [owner | {"controller": True}]}

    def _delete(self, current: Json) -> None:
        name = current["metadata"]["name"]
        try:
            self._api.request("DELETE", f"{self._resources.slices_path()}/{name}")
        except ApiError as error:
            if error.status != 404:
                raise
        metrics.slice_writes.labels("DELETE").inc()
        self._informer.note(current, deleted=True)
        self._altered.pop(name, None)
