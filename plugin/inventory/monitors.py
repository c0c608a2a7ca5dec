"""Where faults are learnt of: the kernel's log for every GPU, and NVML for those in use."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from plugin.host.kernel_log import KernelLog, ModuleLoaded, Xid
from plugin.host.nvml.client import Call, Nvml, NvmlError
from plugin.host.state import RecordFolder
from plugin.inventory.health import FATAL_ERRORS, Health
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff, Deadline

log = logging.getLogger(__name__)


class _Bookmark(Struct):
    boot_id: str
    sequence: int


def follow_kernel_log(
    path: str, folder: Path, boot_id: str, health: Health, status: Status
) -> None:
    """Catch up on what was logged while we were away, and go on in the background."""
    try:
        kernel_log = KernelLog(path)
        backlog = list(kernel_log.unread())
    except OSError as error:
        message = (
            f"cannot read {path}: {error.strerror}; run privileged, or idle GPUs' XIDs go unseen"
        )
        status.report("kernel-log", Problem("KernelLogUnreadable", message))
        return
    bookmarks = RecordFolder(folder, _Bookmark, sync=False)
    stored = bookmarks.load()[0].get("kernel-log")
    bookmark = stored if stored and stored.boot_id == boot_id else _Bookmark(boot_id, -1)

    def save() -> None:
        with suppress(PluginError):
            bookmarks.save("kernel-log", bookmark)

    def report(records: Iterable[Xid | ModuleLoaded], old_until: int = -1) -> bool:
        last = bookmark.sequence
        for xid in records:
            if isinstance(xid, Xid) and xid.sequence > bookmark.sequence:
                old = xid.sequence <= old_until
                health.report(xid.address, xid.number, "kernel", old=old, recovery=xid.recovery)
                bookmark.sequence = xid.sequence
        return bookmark.sequence != last

    def follow() -> NoReturn:
        while True:
            kernel_log.wait()
            if report(kernel_log.unread()):
                save()

    # What came before the driver was last loaded, or before our first start ever, is history.
    history = (r.sequence for r in backlog if stored is None or isinstance(r, ModuleLoaded))
    report(backlog, old_until=max(history, default=-1))
    save()
    spawn("kernel-log", follow)


class Watchers:
    """One NVML call for each GPU that a container has open anyway."""

    def __init__(
        self,
        nvml: Nvml,
        health: Health,
        snapshot: Callable[[], Snapshot],
        in_use: Callable[[Gpu], bool],
        delay: float,
    ) -> None:
        self._nvml = nvml
        self._health = health
        self._snapshot = snapshot
        self._in_use = in_use
        self._lock = threading.Lock()
        self._calls: dict[str, Call] = {}
        self._not_before: dict[str, Deadline] = {}
        # The first pause spares a claim's own start the cost of a worker's.
        self._backoff: dict[str, Backoff] = defaultdict(lambda: Backoff(delay, 600))

    def maintain(self) -> None:
        with self._lock:
            snapshot = self._snapshot()
            wanted = self._release(snapshot)
            for address in wanted - self._calls.keys() - self._not_before.keys():
                self._not_before[address] = Deadline(self._backoff[address].next())
            due = [
                a
                for a, end in self._not_before.items()
                if end.expired and not self._nvml.is_stuck(a)
            ]
            if not due or snapshot.driver is None:
                return
            calls = self._nvml.start(snapshot.driver.nvml_library, "watch", due)
            for address, call in zip(due, calls, strict=True):
                del self._not_before[address]
                self._calls[address] = call
                spawn("watch", partial(self._listen, snapshot.gpus[address], call))

    def release(self) -> None:
        """Let go at once of the GPUs that have become idle."""
        with self._lock:
            if self._calls:
                self._release(self._snapshot())

    def _release(self, snapshot: Snapshot) -> set[str]:
        # A faulty GPU has nothing more to tell, and holding it would block its reset.
        sound = (g for g in snapshot.gpus.values() if not (g.reason or g.verdict or g.is_prebound))
        wanted = {gpu.address for gpu in sound if not gpu.switch and self._in_use(gpu)}
        for address in self._backoff.keys() - wanted:
            del self._backoff[address]
            self._not_before.pop(address, None)
            if call := self._calls.pop(address, None):
                call.abort()
        return wanted

    def _listen(self, gpu: Gpu, call: Call) -> None:
        try:
            for xid in call.results():
                self._health.report(gpu.address, xid, "nvml")
        except NvmlError as error:
            log.info("%s has no NVML events for now: %s", gpu, error)
            if action := FATAL_ERRORS.get(error.kind):
                self._health.condemn(gpu, None, action, on_probation=True)
        with self._lock:
            if self._calls.get(gpu.address) is call:
                del self._calls[gpu.address]
