"""Asks the kubelet which pods have which devices."""

import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from plugin.kubelet.server import Stub, dial
from protos import podresources_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
_START_SECONDS = 30


class InUse(NamedTuple):
    """What the kubelet has on the node, each as `namespace/name`."""

    pods: set[str]
    claims: set[str]


class PodResources:
    """A client of the kubelet's pod-resources API. Each question gives None if it is silent."""

    def __init__(self, socket: Path) -> None:
        self.socket = socket

    def knows_its_pods(self) -> bool:
        """A kubelet that has just started answers before it has learnt of its pods."""
        with suppress(OSError):
            return abs(time.time() - self.socket.stat().st_mtime) > _START_SECONDS
        return False

    has_settled = knows_its_pods  # Its old name.

    def device_holders(self) -> dict[str, list[str]] | None:
        """The pods by the id of each NVIDIA device, without its replica's number."""
        if (answer := self._ask("List")) is None:
            return None
        holders = defaultdict(list)
        for pod in answer.pods:
            granted = (devices for container in pod.containers for devices in container.devices)
            ids = (i for d in granted if d.resource_name.startswith("nvidia.com/") for i in d.ids)
            for name in ids:
                holders[name.partition("::")[0]].append(f"{pod.namespace}/{pod.name}")
        return dict(holders)

    def in_use(self) -> InUse | None:
        if not self.knows_its_pods() or (answer := self._ask("List")) is None:
            return None
        claims = (claim for pod in answer.pods for c in pod.containers for claim in c.claims)
        return InUse(
            {f"{pod.namespace}/{pod.name}" for pod in answer.pods},
            {f"{claim.namespace}/{claim.name}" for claim in claims},
        )

    def served_resources(self) -> set[str] | None:
        """Those of which some device plugin offers a healthy device."""
        if (answer := self._ask("GetAllocatableResources")) is None:
            return None
        return {devices.resource_name for devices in answer.devices if devices.ids}

    def _ask(self, method: str) -> Any:
        if not self.socket.exists():
            return None
        try:
            with dial(self.socket) as channel:
                return getattr(Stub(channel, SERVICE), method)(pb.Nothing(), timeout=2)
        except grpc.RpcError:
            return None
