"""Shows the status in the cluster: a condition on our Node, and Events."""

import logging
import threading
import time
from contextlib import suppress

from plugin.kube.api import Api, ApiError, Json
from plugin.kube.mirror import Mirror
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
    def __init__(self, api: Api, node: str, status: Status) -> None:
        self._api = api
        self._node = node
        self._status = status
        self._loop = Loop("node-status", self._pass)
        self._mirror = Mirror(
            api, lambda: "/api/v1/nodes", f"metadata.name={node}", self._loop.wake
        )
        self._lock = threading.Lock()
        self._stopped = False
        self._backoff = Backoff(0.2, 20)
        self._starting = Deadline(_START_SECONDS)
        self._sent: Json | None = None
        self._forbidden: set[str] = set()
        self._announced: set[tuple[str, str]] = set()
        self._quiet_until: dict[tuple[str, str], Deadline] = {}

    def start(self) -> None:
        self._status.subscribe(self._loop.wake)
        self._mirror.start("node-watch")
        self._loop.start()

    def stop(self, deadline: Deadline) -> None:
        """Say that nobody keeps the condition true any longer."""
        self._stopped = True
        if self._lock.acquire(timeout=deadline.remaining):
            stopped = {"status": "Unknown", "reason": "Stopped", "message": "gpu-dra has stopped"}
            with suppress(ApiError):
                self._patch(stopped, None, deadline)

    def _pass(self) -> float | None:
        summary = self._status.summary()
        routine = not summary.ready and all(p.expected for p in summary.problems if p.blocking)
        if routine and not self._starting.expired:
            return self._starting.remaining
        try:
            with self._lock:
                if not self._stopped:
                    self._keep_condition(summary)
            self._announce(summary)
        except ApiError as error:
            log.debug("cannot report the status: %s", error)
            return self._backoff.next()
        self._backoff.reset()
        return None

    def _keep_condition(self, summary: Summary) -> None:
        wanted = {
            "status": str(summary.ready),
            "reason": summary.reason,
            "message": "; ".join(summary.lines)[:_MAX_MESSAGE],
        }
        try:
            if (nodes := self._mirror.items()) is None:
                return
            conditions = nodes.get(self._node, {}).get("status", {}).get("conditions", [])
            stored = next((entry for entry in conditions if entry["type"] == CONDITION), None)
        except ApiError:
            stored = self._sent
        known = self._sent if "nodes/status" in self._forbidden else stored
        if known is None or not wanted.items() <= known.items():
            self._patch(wanted, stored)

    def _patch(self, wanted: Json, stored: Json | None, deadline: Deadline | None = None) -> None:
        condition = wanted | {"type": CONDITION, "lastHeartbeatTime": timestamp()}
        if stored is None or stored["status"] != wanted["status"]:
            condition["lastTransitionTime"] = timestamp()
        path, body = f"/api/v1/nodes/{self._node}/status", {"status": {"conditions": [condition]}}
        if node := self._write("nodes/status", "PATCH", path, body, deadline):
            self._mirror.note(node)
        self._sent = wanted

    def _announce(self, summary: Summary) -> None:
        """A warning for each new problem, and a word when the node is ready again."""
        news = {(p.reason, p.message) for p in summary.problems if not p.expected}
        if summary.ready:
            news.add(("Ready", "gpu-dra is ready"))
        self._announced &= news
        self._quiet_until = {key: end for key, end in self._quiet_until.items() if not end.expired}
        for key in sorted(news - self._announced):
            # The first word of a start that went well would only add to a fleet's load.
            routine = key[0] == "Ready" and not self._starting.expired and not self._quiet_until
            if not routine and key not in self._quiet_until:
                self._event(*key)
                self._quiet_until[key] = Deadline(_REPEAT_SECONDS)
            self._announced.add(key)

    def _event(self, reason: str, message: str) -> None:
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
        self._write("events", "POST", "/api/v1/namespaces/default/events", event)

    def _write(
        self, resource: str, method: str, path: str, body: Json, deadline: Deadline | None = None
    ) -> Json | None:
        """What RBAC forbids is skipped. It is tried again with the next news."""
        try:
            written = self._api.request(method, path, body, deadline=deadline)
        except ApiError as error:
            if error.status != 403:
                raise
            if resource not in self._forbidden:
                log.info("writing %s is forbidden, so the status is not shown there", resource)
            self._forbidden.add(resource)
            return None
        self._forbidden.discard(resource)
        return written
