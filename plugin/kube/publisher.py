"""The one loop that writes ResourceSlices. It writes the difference, and so nothing at rest."""

import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from plugin.inventory.snapshot import Snapshot
from plugin.kube.api import Api, ApiError, Json
from plugin.kube.features import fallbacks, probe_features, without_dropped
from plugin.kube.mirror import Mirror
from plugin.kube.resources import GROUP, Resources
from plugin.kube.slices import Features, build_slices, needs_features
from plugin.model import DRIVER_NAME
from plugin.model.device import Device
from plugin.runtime import metrics
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Deadline

log = logging.getLogger(__name__)

_FIRST_ANSWERS_SECONDS = 2.0
"""How long a start waits for NVML, so as to publish once rather than GPU by GPU."""


class Publisher:
    def __init__(
        self,
        api: Api,
        resources: Resources,
        node: str,
        snapshot: Callable[[], Snapshot],
        status: Status,
    ) -> None:
        self._api = api
        self._resources = resources
        self._node = node
        self._snapshot = snapshot
        self._status = status
        self._loop = Loop("publisher", self._pass)
        self.wake = self._loop.wake
        selector = f"spec.nodeName={node},spec.driver={DRIVER_NAME}"
        self._mirror = Mirror(api, self._discover_path, selector, self.wake)
        self._features: Features | None = None
        self._backoff = Backoff(0.1, 20)
        self._built: tuple[object, dict[str, Json]] = None, {}
        self._in_step: object = None
        """The wanted and the stored slices, when they last needed no write."""
        self._patience = Deadline(_FIRST_ANSWERS_SECONDS)
        self._altered: dict[str, tuple[Json, Json]] = {}
        """Specs that the server stored otherwise than we sent them. Resending would not help."""
        starting = "the ResourceSlices are not published yet"
        status.report("publisher", Problem("NotPublished", starting, blocking=True, expected=True))

    def start(self) -> None:
        self._mirror.start("slice-watch")
        self._loop.start()

    def _discover_path(self) -> str:
        self._features = None  # The server may have been restarted with other gates.
        self._resources.discover()
        return self._resources.slices_path()

    def _pass(self) -> float | None:
        snapshot = self._snapshot()
        if not snapshot.settled and not self._patience.expired:
            return self._patience.remaining
        stored, devices = None, snapshot.devices
        try:
            if (stored := self._mirror.items()) is None:
                return None
            version, features = self._resources.version(), self._features_for(devices)
            self._sync(self._slices(devices, version, features), stored)
        except ApiError as error:
            if error.status != 409:  # A conflict says only that the watch is about to bring news.
                metrics.publish_errors.inc()
                message = f"cannot publish ResourceSlices: {error}"
                self._status.report("publisher", Problem("NotPublished", message, blocking=True))
            return None if stored is None else self._backoff.next()  # The mirror retries itself.
        self._backoff.reset()
        altered = (
            Problem("SliceAltered", f"the API server changed ResourceSlice {name} as it stored it")
            for name in self._altered
        )
        self._status.report("publisher", *fallbacks(features, devices), *altered)
        return None

    def _slices(
        self, devices: Sequence[Device], version: str, features: Features
    ) -> dict[str, Json]:
        """A claim changes the snapshot several times, and seldom the slices, which can be large."""
        # Only without counters does it show whether a device exists yet.
        listed = [replace(d, exists=True) for d in devices] if features.counters else devices
        if (basis := (listed, version, features)) != self._built[0]:
            self._built = basis, build_slices(devices, self._node, version, features)
        return self._built[1]

    def _features_for(self, devices: Sequence[Device]) -> Features:
        if (features := self._features) is None and needs_features(devices):
            self._features = features = probe_features(self._api, self._resources, self._node)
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
        self._mirror.note(written)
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
        self._mirror.note(current, deleted=True)
        self._altered.pop(name, None)
