"""Asks the kubelet which pods have which devices."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from plugin.claims.sweeper import InUse
from plugin.inventory.usage import Usage
from plugin.kubelet.server import Stub, dial
from plugin.runtime.threads import Loop
from protos import podresources_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
_SETTLE_SECONDS = 30


class PodResources:
    """Each question gives None if the kubelet does not answer."""

    def __init__(self, socket: Path) -> None:
        self.socket = socket

    def has_settled(self) -> bool:
        """A kubelet that has just started answers before it has learnt of its pods."""
        with suppress(OSError):
            return abs(time.time() - self.socket.stat().st_mtime) > _SETTLE_SECONDS
        return False

    def device_holders(self) -> dict[str, list[str]] | None:
        """The pods by the id of each NVIDIA device, without its replica's number."""
        if (answer := self._ask("List")) is None:
            return None
        holders = defaultdict(list)
        for pod in answer.pods:
            for devices in (devices for c in pod.containers for devices in c.devices):
                for name in devices.ids if devices.resource_name.startswith("nvidia.com/") else ():
                    holders[name.partition("::")[0]].append(f"{pod.namespace}/{pod.name}")
        return dict(holders)

    def in_use(self) -> InUse | None:
        if not self.has_settled() or (answer := self._ask("List")) is None:
            return None
        claims = (claim for pod in answer.pods for c in pod.containers for claim in c.claims)
        return InUse(
            {f"{pod.namespace}/{pod.name}" for pod in answer.pods},
            {f"{claim.namespace}/{claim.name}" for claim in claims},
        )

    def served_resources(self) -> set[str] | None:
        """Those of which some device plugin offers a healthy device."""
        answer = self._ask("GetAllocatableResources")
        return answer and {devices.resource_name for devices in answer.devices if devices.ids}

    def _ask(self, method: str) -> Any:
        if not self.socket.exists():
            return None
        try:
            with dial(self.socket) as channel:
                return getattr(Stub(channel, SERVICE), method)(pb.Nothing(), timeout=2)
        except grpc.RpcError:
            return None


def follow_usage(
    kubelet: PodResources, usage: Usage, on_news: Callable[[], object], interval: float
) -> None:
    """Ask once now, and then only for as long as the answer may change."""

    def ask() -> bool:
        asked_at, settled = time.monotonic(), kubelet.has_settled()
        holders = kubelet.device_holders()
        usage.note_answer(holders or {}, asked_at, whole=settled and holders is not None)
        return holders is not None

    def one_pass() -> float | None:
        if usage.may_change and ask():
            on_news()
        return interval if usage.may_change else None

    ask()
    loop = Loop("pod-resources", one_pass)
    usage.ask_again = loop.wake
    loop.start()
