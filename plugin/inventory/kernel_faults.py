"""Follows the kernel's log, which tells of faults on every GPU."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from plugin.host.kernel_log import Complaint, KernelLog, ModuleLoaded, Record, Xid
from plugin.host.state import RecordFolder
from plugin.inventory.health import Health
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import spawn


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

    def report(records: Iterable[Record], old_until: int = -1) -> bool:
        last = bookmark.sequence
        for record in records:
            if isinstance(record, Complaint):
                health.report_complaint(record.address, record.message)
            elif isinstance(record, Xid) and record.sequence > bookmark.sequence:
                bookmark.sequence, old = record.sequence, record.sequence <= old_until
                health.report(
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
