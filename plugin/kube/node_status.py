"""Shows the status in the cluster: a condition on our Node, and Events."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from plugin.kube.api import Api, Json, PatchType
from plugin.kube.errors import ApiError
from plugin.kube.informer import Informer
from plugin.runtime.status import Status, Summary
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Deadline, timestamp

log = logging.getLogger(__name__)

CONDITION = "GPUPluginReady"
_MAX_MESSAGE = 1024
_START_SECONDS = 5.0
"""How long a start may take before it is worth a write of its own."""
_REPEAT_SECONDS = 300.0
"""A fault that comes and goes raises the same Event no more often than this."""


class NodeStatus:
    """Keeps our condition on the Node current, and creates an Event for each new problem."""

    def __init__(self, api: Api, node: str, status: Status) -> None:
        self._api = api
        self._node = node
        self._status = status
        self._loop = Loop("node-status", self._pass)
        self._informer = Informer(
            api, lambda: "/api/v1/nodes", self._loop.wake, field_selector=f"metadata.name={node}"
        )
        self._lock = threading.Lock()
        self._stopped = False
        self._backoff = Backoff(0.2, 20)
        self._starting = Deadline(_START_SECONDS)
        self._sent: Json | None = None
        self._forbidden: set[str] = set()
        self._reported: set[tuple[str, str]] = set()
        self._quiet_until: dict[tuple[str, str], Deadline] = {}

    def start(self) -> None:
        self._status.subscribe(self._loop.wake)
        self._informer.start("node-watch")
        self._loop.start()

    def stop(self, deadline: Deadline) -> None:
        """Set the condition to Unknown, since nothing updates it from now on."""
        self._stopped = True
        if self._lock.acquire(timeout=deadline.remaining):
            stopped = {"status": "Unknown", "reason": "Stopped", "message": "gpu-dra has stopped"}
            with suppress(ApiError):
                self._patch(stopped, None, deadline)

    def _pass(self) -> float | None:
        summary = self._status.summary()
        only_expected = all(problem.expected for problem in summary.problems if problem.blocking)
        if not summary.ready and only_expected and not self._starting.expired:
            return self._starting.remaining
        try:
            with self._lock:
                if not self._stopped:
                    self._update_condition(summary)
            self._create_events(summary)
        except ApiError as error:
            log.debug("cannot report the status: %s", error)
            return self._backoff.next()
        self._backoff.reset()
        return None

    def _update_condition(self, summary: Summary) -> None:
        wanted = {
            "status": str(summary.ready),
            "reason": summary.reason,
            "message": "; ".join(summary.lines)[:_MAX_MESSAGE],
        }
        try:
            if (nodes := self._informer.items()) is None:
                return
            stored = _our_condition(nodes.get(self._node, {}))
        except ApiError:
            stored = self._sent
        known = self._sent if "nodes/status" in self._forbidden else stored
        if known is None or any(known.get(field) != value for field, value in wanted.items()):
            self._patch(wanted, stored)

    def _patch(self, wanted: Json, stored: Json | None, deadline: Deadline | None = None) -> None:
        condition = wanted | {"type": CONDITION, "lastHeartbeatTime": timestamp()}
        if stored is None or stored["status"] != wanted["status"]:
            condition["lastTransitionTime"] = timestamp()
        path = f"/api/v1/nodes/{self._node}/status"
        body = {"status": {"conditions": [condition]}}
        # A strategic merge joins conditions by type, so those of the kubelet stay as they are.
        patch = partial(self._api.patch, path, body, PatchType.STRATEGIC_MERGE, deadline=deadline)
        if node := self._write("nodes/status", patch):
            self._informer.note(node)
        self._sent = wanted

    def _create_events(self, summary: Summary) -> None:
        """A warning for each new problem, and a normal Event when the node is ready again."""
        current = {(p.reason, p.message) for p in summary.problems if not p.expected}
        if summary.ready:
            current.add(("Ready", "gpu-dra is ready"))
        self._reported &= current
        self._quiet_until = {key: end for key, end in self._quiet_until.items() if not end.expired}
        for key in sorted(current - self._reported):
            reason, message = key
            # An Event for each start that went well would only add to a fleet's load.
            clean_start = reason == "Ready" and not self._starting.expired and not self._quiet_until
            if not clean_start and key not in self._quiet_until:
                self._create_event(reason, message)
                self._quiet_until[key] = Deadline(_REPEAT_SECONDS)
            self._reported.add(key)

    def _create_event(self, reason: str, message: str) -> None:
        event = {
            "metadata": {"name": f"{self._node[:230].rstrip('.-')}.{time.time_ns():x}"},
            # Its name as its UID is how the kubelet does it, and what `kubectl describe` seeks.
            "involvedObject": {"kind": "Node", "name": self._node, "uid": self._node},
            "type": "Normal" if reason == "Ready" else "Warning",
            "reason": reason,
            "message": message[:_MAX_MESSAGE],
            "source": {"component": "gpu-dra", "host": self._node},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
            "count": 1,
        }
        path = "/api/v1/namespaces/default/events"
        self._write("events", partial(self._api.request, "POST", path, event))

    def _write(self, resource: str, send: Callable[[], Json]) -> Json | None:
        """A write that RBAC forbids is skipped, and tried again when the status next changes."""
        try:
            written = send()
        except ApiError as error:
            if error.status != 403:
                raise
            if resource not in self._forbidden:
                log.info("writing %s is forbidden, so the status is not shown there", resource)
            self._forbidden.add(resource)
            return None
        self._forbidden.discard(resource)
        return written


def _our_condition(node: Json) -> Json | None:
    conditions: list[Json] = node.get("status", {}).get("conditions", [])
    for condition in conditions:
        if condition["type"] == CONDITION:
            return condition
    return None
