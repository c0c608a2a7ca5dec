"""What the commands do when no daemon answers: they wire the same parts by themselves."""

import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from plugin.claims import store
from plugin.claims.adoption import CHECKPOINT, MARKS, Adoption
from plugin.config.settings import Settings
from plugin.daemon.core import Core
from plugin.daemon.report import describe
from plugin.health.faults import clear_faults
from plugin.host.instance import InstanceLock
from plugin.model.errors import PluginError
from plugin.model.report import NodeReport
from plugin.runtime.status import Status
from plugin.runtime.timing import Deadline
from plugin.runtime.watchdog import STALL_SECONDS
from plugin.state import gpus


def survey(settings: Settings) -> NodeReport:
    """Scan the node as a daemon would at its start, on a copy of the records."""
    try:
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    except OSError as error:
        raise PluginError("no daemon answers, and no folder is writable; set TMPDIR") from error
    with scratch as folder:
        copy = replace(settings, kubelet_plugins_directory_path=Path(folder))
        _copy_records(settings.data_dir, copy.data_dir)
        encoded = msgspec.json.encode(_scan(copy))
    # Its messages name files in the copy, where they should name the real ones.
    encoded = encoded.replace(_in_json(copy.data_dir), _in_json(settings.data_dir))
    return msgspec.json.decode(encoded, type=NodeReport)


def clear_faults_on_disk(settings: Settings, names: list[str]) -> list[str]:
    if not settings.data_dir.is_dir():
        raise PluginError(
            f"{settings.data_dir} does not exist; set --kubelet-plugins-directory-path"
        )
    if not InstanceLock(settings.data_dir).try_acquire():
        raise PluginError("the daemon is running but does not answer; try again")
    return clear_faults(Core(settings, Status()).gpus, names)


def _scan(settings: Settings) -> NodeReport:
    core = Core(settings, Status())
    core.start()

    def scan() -> None:
        try:
            core.inventory.scan(Deadline(STALL_SECONDS * 3))
        except PluginError as error:
            raise PluginError("; ".join(core.status.summary().lines)) from error

    scan()
    while not core.inventory.snapshot.is_complete:
        time.sleep(0.02)
        scan()
    adoption = Adoption(
        settings.data_dir,
        core.claims,
        core.changes,
        boot_id=core.boot_id,
        pool=settings.node_name,
        namespace=settings.namespace,
    )
    if settings.with_dra and settings.node_name:
        for _ in range(2):  # A claim that holds a GPU can change its role, and so be adopted.
            adoption.adopt_ready_claims(core.inventory.snapshot)
            scan()
    core.report_problems()
    core.status.report("claims", *core.claims.problems(), *adoption.problems)
    return describe(core, live=False)


def _in_json(path: Path) -> bytes:
    return msgspec.json.encode(str(path)).strip(b'"')


def _copy_records(source: Path, target: Path) -> None:
    """A daemon that is slow to answer may still be replacing them."""

    def copy_file(path: str | Path, destination: str | Path) -> None:
        with suppress(FileNotFoundError):
            shutil.copyfile(path, destination)

    try:
        target.mkdir()
        copy_file(source / CHECKPOINT, target / CHECKPOINT)
        for name in (gpus.RECORDS, gpus.BACKUPS, store.FOLDER, MARKS):
            with suppress(FileNotFoundError):
                shutil.copytree(source / name, target / name, copy_function=copy_file)
    except OSError as error:
        raise PluginError(f"cannot read {source}; run as root") from error
