"""Which GPUs pods have from a device plugin. The kubelet tells of each grant, but of no release."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from plugin.inventory.snapshot import Gpu

_GRACE_SECONDS = 2.0  # From our answer to Allocate until the kubelet lists it, with room to spare.
_LISTING_SECONDS = 6.0  # Until our next question has brought that list.


class Usage:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._granted_at: dict[str, float] = {}
        self._pods: Mapping[str, list[str]] = {}
        self._is_known = False
        self.ask_again: Callable[[], None] = lambda: None

    @property
    def may_change(self) -> bool:
        """Whether asking the kubelet again could bring news."""
        return bool(self._pods or self._granted_at or not self._is_known)

    @property
    def holders(self) -> Mapping[str, list[str]]:
        """The pods by device id."""
        return self._pods

    def note_grant(self, addresses: Iterable[str]) -> None:
        with self._lock:
            self._granted_at |= dict.fromkeys(addresses, time.monotonic())
        self.ask_again()

    def doubt(self) -> None:
        with self._lock:
            self._is_known = False
        self.ask_again()

    def note_answer(self, pods: Mapping[str, list[str]], asked_at: float, *, whole: bool) -> None:
        """`pods` are by device id. An answer that may not be whole frees nothing."""
        with self._lock:
            self._is_known = whole
            self._pods = pods if whole else {**self._pods, **pods}
            if whole:
                recent = asked_at - _GRACE_SECONDS
                self._granted_at = {a: at for a, at in self._granted_at.items() if at > recent}

    def pods(self, gpu: Gpu) -> tuple[str, ...]:
        """Those that are known to have the GPU, or a part or a replica of it."""
        if not (pods := self._pods):
            return ()
        ids = [gpu.address]
        if gpu.facts:
            ids += [gpu.facts.uuid, *(i.uuid for i in gpu.facts.mig.instances if i.uuid)]
        return tuple(sorted({pod for name in ids for pod in pods.get(name, ())}))

    def is_used(self, gpu: Gpu) -> bool:
        """Whether a pod has it, or has just been granted it."""
        # With no word from the kubelet a grant is never forgotten, so here it lapses.
        age = time.monotonic() - self._granted_at.get(gpu.address, -math.inf)
        return bool(gpu.pods) or age < _LISTING_SECONDS

    def may_be_used(self, gpu: Gpu) -> bool:
        """No answer counts as in use."""
        with self._lock:
            return not self._is_known or gpu.address in self._granted_at or bool(self.pods(gpu))
