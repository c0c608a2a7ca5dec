"""The current snapshot, and the one thread that replaces it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from plugin.inventory.availability import while_stalled
from plugin.inventory.prober import Prober
from plugin.inventory.scanner import Scanner
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.model.errors import Unavailable
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Clock, Deadline
from plugin.runtime.watchdog import STALL_SECONDS


class Inventory:
    """Other threads read `snapshot`, ask for a scan, or wait for one until a deadline.

    No lock is held during a scan, so one that stalls blocks nobody past their deadline.
    """

    def __init__(
        self,
        scanner: Scanner,
        prober: Prober,
        interval: float,
        on_change: Callable[[Snapshot], None],
        clock: Clock,
    ) -> None:
        """It scans at least every `interval`. `on_change` must not block."""
        self._scanner = scanner
        self._prober = prober
        self._interval = interval
        self._on_change = on_change
        self._loop = Loop("scan", self._scan_once)
        self._progress = threading.Condition()
        self._requested = 0
        """Counts the requests for a scan."""
        self._served = 0
        """How many of those came before the start of the last finished scan."""
        self._clock = clock
        self._scan_due: Deadline | None = None
        """When the scan that is under way counts as stalled."""
        self._scanned = Snapshot()
        self.snapshot = self._scanned

    def start(self) -> None:
        self._loop.start()

    def wake(self) -> None:
        """Ask for a scan that begins after this call."""
        with self._progress:
            self._requested += 1
        self._loop.wake()

    def wait_for_first_scan(self, deadline: Deadline) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: self._served > 0, deadline.remaining)

    def catch_up(self, deadline: Deadline) -> Snapshot:
        """Wait for every scan that is under way or has been asked for. Raises Unavailable."""
        with self._progress:
            wanted = self._requested
            if not self._progress.wait_for(lambda: self._served >= wanted, deadline.remaining):
                raise Unavailable(
                    "the scan of the node has not finished; the node's status says what is stuck"
                )
            return self.snapshot

    def scan(self, deadline: Deadline) -> Snapshot:
        """A snapshot that was taken after this call began. Raises Unavailable."""
        self.wake()
        return self.catch_up(deadline)

    def try_scan(self, seconds: float) -> Snapshot:
        """Like `scan`, for a caller that goes on with the last snapshot rather than fail."""
        with suppress(Unavailable):
            return self.scan(Deadline(seconds))
        return self.snapshot

    def revalidate(self, device_names: Iterable[str], deadline: Deadline) -> Snapshot:
        """A snapshot that is true of these devices now. For whole GPUs that needs no scan."""
        snapshot = self.snapshot
        if self._scanner.is_current(snapshot, device_names):
            return snapshot
        return self.scan(deadline)

    def wait_for_gpu(self, address: str, deadline: Deadline) -> GpuSnapshot:
        """The GPU, once NVML has answered about it. Raises Unavailable."""
        self.catch_up(deadline)
        with self._progress:
            self._progress.wait_for(
                lambda: not self.snapshot.gpu(address).awaits_nvml, deadline.remaining
            )
            gpu = self.snapshot.gpu(address)
        gpu.require_answer()
        return gpu

    @contextmanager
    def pause_queries(self, address: str, deadline: Deadline) -> Iterator[None]:
        """Ask NVML nothing while the GPU is being changed, and everything again afterwards."""
        try:
            with self._prober.paused(address):
                self.scan(deadline)
                yield
        finally:
            self.wake()

    def withhold_if_stalled(self) -> None:
        """No new pod can start while a scan hangs, so stop attracting them until it ends."""
        with self._progress:
            if self._scan_due is None or not self._scan_due.expired:
                return
            self._scan_due = None
            self.snapshot = snapshot = while_stalled(self._scanned)
        self._on_change(snapshot)

    def _scan_once(self) -> float:
        with self._progress:
            self._requested = serving = self._requested + 1  # So that `catch_up` waits for this.
            self._scan_due = Deadline(STALL_SECONDS, self._clock)
        scanned = self._scanner.scan(self._scanned)
        with self._progress:
            is_new = scanned is not self.snapshot
            self._scan_due = None
            self.snapshot = self._scanned = scanned
        if is_new:
            self._on_change(scanned)
        with self._progress:
            self._served = serving
            self._progress.notify_all()
        return self._interval
