"""Stands in for the scheduler."""

import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tests.rigs.bench.api import Api
from tests.rigs.bench.common import REQUEST_NAME, RESOURCE_API, BenchError, Json, require
from tests.rigs.bench.wire import PB


@dataclass(frozen=True)
class Device:
    driver: str
    pool: str
    name: str
    spec: Json = field(compare=False)

    @property
    def shareable(self) -> bool:
        return bool(self.spec.get("allowMultipleAllocations"))


@dataclass
class Claim:
    namespace: str
    name: str
    uid: str
    device: Device
    cdi_ids: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return f"{RESOURCE_API}/namespaces/{self.namespace}/resourceclaims/{self.name}"

    def as_request(self) -> Any:
        reference = {"namespace": self.namespace, "uid": self.uid, "name": self.name}
        return PB["ClaimsRequest"](claims=[reference])


class Scheduler:
    """Owns the API objects: the node, a namespace, and allocated claims."""

    def __init__(self, api: Api, node: str) -> None:
        self.api = api
        self.node = node
        self.namespace = f"dra-bench-{uuid.uuid4().hex[:8]}"
        self._claims = f"{RESOURCE_API}/namespaces/{self.namespace}/resourceclaims"
        self._slices = f"{RESOURCE_API}/resourceslices?fieldSelector=spec.nodeName%3D{node}"

    @contextmanager
    def installed(self) -> Iterator[None]:
        require(
            not self.api.request("GET", self._slices)["items"],
            f"node {self.node} already has ResourceSlices; use a node no driver is serving",
        )
        with ExitStack() as undo:
            node = {"metadata": {"name": self.node}}
            if self.api.request("POST", "/api/v1/nodes", node, allow=[409]):
                undo.callback(self.api.request, "DELETE", f"/api/v1/nodes/{self.node}")
            labels = {"resource.kubernetes.io/admin-access": "true"}
            namespace = {"metadata": {"name": self.namespace, "labels": labels}}
            self.api.request("POST", "/api/v1/namespaces", namespace)
            undo.callback(self.api.request, "DELETE", f"/api/v1/namespaces/{self.namespace}")
            undo.callback(self.reset)
            yield

    def reset(self) -> None:
        self.api.request("DELETE", self._claims)
        self.api.request("DELETE", self._slices)

    def expect_pool(self) -> Future[tuple[float, list[Device]]]:
        """Resolves to the time when a complete, non-empty pool appeared, and its devices."""
        events = self.api.watch(self._slices)
        outcome: Future[tuple[float, list[Device]]] = Future()

        def follow() -> None:
            pools: dict[tuple[str, int], dict[str, Json]] = defaultdict(dict)
            with suppress(OSError):  # The caller's own timeout reports a silent watch.
                for event in events:
                    if event["type"] == "ERROR":
                        outcome.set_exception(BenchError(f"watch failed: {event['object']}"))
                        return
                    if event["type"] not in ("ADDED", "MODIFIED"):
                        continue
                    spec = event["object"]["spec"]
                    pool = spec["pool"]
                    slices = pools[pool["name"], pool["generation"]]
                    slices[event["object"]["metadata"]["name"]] = spec
                    devices = [
                        Device(spec["driver"], pool["name"], device["name"], device)
                        for part in slices.values()
                        for device in part.get("devices") or []
                    ]
                    if devices and len(slices) == pool["resourceSliceCount"]:
                        outcome.set_result((time.perf_counter(), devices))
                        return

        threading.Thread(target=follow, daemon=True).start()
        return outcome

    def allocate(
        self, device: Device, *, shared: bool = False, config: Json | None = None
    ) -> Claim:
        """Creates a claim on `device`, allocated and reserved for a pod.

        A shared claim can coexist with others on its device: through consumable
        capacity where the device offers it, otherwise through admin access.
        """
        name = f"claim-{uuid.uuid4().hex[:12]}"
        request: Json = {"deviceClassName": device.driver}
        result: Json = {
            "request": REQUEST_NAME,
            "driver": device.driver,
            "pool": device.pool,
            "device": device.name,
        }
        if device.shareable:
            result["shareID"] = str(uuid.uuid4())
            result["consumedCapacity"] = {
                key: capacity.get("requestPolicy", {}).get("default", capacity["value"])
                for key, capacity in device.spec.get("capacity", {}).items()
            }
        elif shared:
            request["adminAccess"] = result["adminAccess"] = True
        spec = {"devices": {"requests": [{"name": REQUEST_NAME, "exactly": request}]}}
        body = self.api.request("POST", self._claims, {"metadata": {"name": name}, "spec": spec})
        on_node = {"key": "metadata.name", "operator": "In", "values": [self.node]}
        opaque = {"driver": device.driver, "parameters": config}
        entries = [{"source": "FromClaim", "opaque": opaque}] if config else []
        body["status"] = {
            "allocation": {
                "devices": {"results": [result], "config": entries},
                "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
            },
            "reservedFor": [{"resource": "pods", "name": name, "uid": str(uuid.uuid4())}],
        }
        claim = Claim(self.namespace, name, body["metadata"]["uid"], device)
        self.api.request("PUT", f"{claim.path}/status", body)
        self.api.request("GET", claim.path)  # The kubelet reads a claim before preparing it.
        return claim

    def delete(self, claim: Claim) -> None:
        self.api.request("DELETE", claim.path)


def independent_devices(devices: list[Device], pattern: str, limit: int) -> list[Device]:
    """The first matching devices by name that draw on no common counter set."""
    chosen: list[Device] = []
    taken: set[str] = set()
    for device in sorted(devices, key=lambda d: d.name):
        counter_sets = {use["counterSet"] for use in device.spec.get("consumesCounters", [])}
        if re.fullmatch(pattern, device.name) and not counter_sets & taken:
            chosen.append(device)
            taken |= counter_sets
    require(chosen, f"no published device matches {pattern!r}")
    return chosen[:limit]
