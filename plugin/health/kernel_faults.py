"""Follows the kernel's log, which tells of faults on every GPU."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cdi.root import Root
from plugin.health.monitor import HealthMonitor
from plugin.host.kernel_log import Complaint, KernelLog, ModuleLoaded, Record, Xid
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import spawn
from plugin.state.folder import RecordFolder
from plugin.state.format import BookmarkRecord

_KMSG = "/dev/kmsg"


def kernel_log_path(host: Root) -> str:
    return host.in_view(_KMSG) if host.exists(_KMSG) else _KMSG


def follow_kernel_log(
    path: str, folder: Path, boot_id: str, health: HealthMonitor, status: Status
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
    bookmarks = RecordFolder(folder, BookmarkRecord, sync=False)
    stored = bookmarks.load()[0].get("kernel-log")
    bookmark = stored if stored and stored.boot_id == boot_id else BookmarkRecord(boot_id, -1)

    def save() -> None:
        with suppress(PluginError):
            bookmarks.save("kernel-log", bookmark)

    def report(records: Iterable[Record], old_until: int = -1) -> bool:
        last = bookmark.sequence
        for record in records:
            if isinstance(record, Complaint):
                health.report_complaint(record.address, record.message)
            elif isinstance(record, Xid) and record.sequence > bookmark.sequence:
                bookmark.sequence = record.sequence
                old = record.sequence <= old_until
                health.report_xid(
                    record.address, record.number, "kernel", old=old, recovery=record.recovery
                )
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
