"""Which GPUs pods have from a device plugin. The kubelet tells of each grant, but of no release."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from plugin.inventory.snapshot import GpuSnapshot
from plugin.kubelet.pod_resources import PodResources
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Clock

_GRACE_SECONDS = 2.0  # From our answer to Allocate until the kubelet lists it, with room to spare.
_LISTING_SECONDS = 6.0  # Until our next question has brought that list.


def pods_on(gpu: GpuSnapshot, holders: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Those that have the GPU, or a MIG instance or a replica of it."""
    if not holders:
        return ()
    ids = [gpu.address]
    if gpu.facts:
        ids += [gpu.facts.uuid, *(i.uuid for i in gpu.facts.mig.instances if i.uuid)]
    return tuple(sorted({pod for name in ids for pod in holders.get(name, ())}))


class Usage:
    """Polls the kubelet's list of pods and their devices, for as long as that may change."""

    def __init__(
        self, kubelet: PodResources, on_answer: Callable[[], None], interval: float, clock: Clock
    ) -> None:
        self._kubelet = kubelet
        self._on_answer = on_answer
        self._interval = interval
        self._clock = clock
        self._loop = Loop("pod-resources", self._poll)
        self._lock = threading.Lock()
        self._granted_at: dict[str, float] = {}
        self._is_known = False
        self.holders: Mapping[str, list[str]] = {}
        """The pods by device id."""

    def start(self) -> None:
        """Returns after the first answer, or failure."""
        self._ask()
        self._loop.start()

    def note_grant(self, addresses: Iterable[str]) -> None:
        with self._lock:
            self._granted_at |= dict.fromkeys(addresses, self._clock())
        self._loop.wake()

    def invalidate(self) -> None:
        """Count every GPU as possibly in use, until the kubelet has answered again."""
        with self._lock:
            self._is_known = False
        self._loop.wake()

    def is_used(self, gpu: GpuSnapshot) -> bool:
        """Whether a pod has it, or has just been granted it."""
        # With no word from the kubelet a grant is never forgotten, so here it lapses.
        age = self._clock() - self._granted_at.get(gpu.address, -math.inf)
        return bool(gpu.pods) or age < _LISTING_SECONDS

    def may_be_used(self, gpu: GpuSnapshot) -> bool:
        """Like `is_used`, but a kubelet that has not answered counts as a yes."""
        with self._lock:
            if not self._is_known or gpu.address in self._granted_at:
                return True
            return bool(pods_on(gpu, self.holders))

    @property
    def _may_change(self) -> bool:
        return bool(self.holders or self._granted_at or not self._is_known)

    def _poll(self) -> float | None:
        if self._may_change and self._ask():
            self._on_answer()
        return self._interval if self._may_change else None

    def _ask(self) -> bool:
        """Whether the kubelet answered. An answer that may not be whole frees nothing."""
        asked_at = self._clock()
        knows_its_pods = self._kubelet.knows_its_pods()
        holders = self._kubelet.device_holders()
        with self._lock:
            self._is_known = knows_its_pods and holders is not None
            if self._is_known:
                self.holders = holders or {}
                recent = asked_at - _GRACE_SECONDS
                self._granted_at = {a: at for a, at in self._granted_at.items() if at > recent}
            elif holders:
                self.holders = {**self.holders, **holders}
        return holders is not None
