"""The socket through which the commands reach the daemon, and what they do if none answers."""

import logging
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from plugin.claims.adoption import CHECKPOINT, MARKS, Adoption
from plugin.claims.journal import Journal
from plugin.daemon.core import Core
from plugin.daemon.report import describe
from plugin.host.instance import CONTROL_SOCKET
from plugin.inventory.ledger import Ledger
from plugin.model.errors import PluginError
from plugin.model.gpu import parse_address
from plugin.model.report import NodeReport
from plugin.model.settings import Settings
from plugin.runtime.http import HttpServer, Reply, text
from plugin.runtime.status import Problem, Status

log = logging.getLogger(__name__)


class Control:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._path = core.settings.current.data_dir / CONTROL_SOCKET
        self._is_ours = False

    def watched_paths(self) -> list[str]:
        return []

    def maintain(self) -> None:
        if self._is_ours and self._path.exists():
            return
        listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)
            listener.bind(str(self._path))
            self._path.chmod(0o600)
            listener.listen()
        except OSError as error:
            listener.close()
            message = f"cannot listen on {self._path}: {error}; check the disk"
            self._core.status.report("control", Problem("PortUnavailable", message))
            return
        HttpServer(
            listener, {"GET /report": self._report, "POST /health/clear": self._clear}
        ).start()
        self._core.status.report("control")
        self._is_ours = True

    def _report(self, _body: bytes) -> Reply:
        return Reply(200, msgspec.json.encode(describe(self._core, live=True)), "application/json")

    def _clear(self, body: bytes) -> Reply:
        try:
            cleared = clear_verdicts(self._core.ledger, msgspec.json.decode(body, type=list[str]))
        except (PluginError, msgspec.DecodeError) as error:
            return text(400, str(error))
        self._core.inventory.refresh()
        return Reply(200, msgspec.json.encode(cleared), "application/json")


def clear_verdicts(ledger: Ledger, names: list[str]) -> list[str]:
    """Of the GPUs with these names, addresses or UUIDs, or else of all. Gives their addresses."""
    records, wanted = ledger.records(), set()
    for name in names:
        spelling = parse_address(name) or name.lower()
        found = {
            address
            for address, record in records.items()
            if spelling
            in (address, *record.names.values(), record.facts and record.facts.uuid.lower())
        }
        if not found:
            raise PluginError(f"this node has no GPU {name!r}; see `gpu-dra devices`")
        wanted |= found
    cleared = sorted(address for address in wanted or records if records[address].verdict)
    for address in cleared:
        ledger.commit(address, lambda record: msgspec.structs.replace(record, verdict=None))
        log.info("the verdict on %s was cleared by hand", address)
    return cleared


def survey(settings: Settings) -> NodeReport:
    """Look at the node as a daemon would at its start, on a copy of the records."""
    try:
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    except OSError as error:
        raise PluginError("no daemon answers, and no folder is writable; set TMPDIR") from error
    with scratch as folder:
        copy = replace(settings, kubelet_plugins_directory_path=Path(folder))
        _copy_records(settings.data_dir, copy.data_dir)
        core = Core(copy, status := Status())
        core.ask_kubelet()
        while not core.inventory.refresh().settled:
            time.sleep(0.02)
        adoption = Adoption(
            copy.data_dir,
            core.store,
            Journal(core.ledger, core.sysfs, core.boot_id),
            boot_id=core.boot_id,
            pool=settings.node_name,
            namespace=settings.namespace,
        )
        for _ in range(2):  # A claim that holds a GPU can change its role, and so be adopted.
            if settings.with_dra and settings.node_name:
                adoption.catch_up(core.inventory.refresh())
        core.inventory.refresh()
        core.ledger.flush()
        core.report_setup()
        status.report("claims", *core.store.problems(), *adoption.problems)
        encoded = msgspec.json.encode(describe(core, live=False))
    copied, true = (msgspec.json.encode(str(each.data_dir))[1:-1] for each in (copy, settings))
    return msgspec.json.decode(encoded.replace(copied, true), type=NodeReport)


def _copy_records(source: Path, target: Path) -> None:
    """A daemon that is slow to answer may still be replacing them."""

    def copy_file(path: str | Path, destination: str | Path) -> None:
        with suppress(FileNotFoundError):
            shutil.copyfile(path, destination)

    try:
        target.mkdir()
        copy_file(source / CHECKPOINT, target / CHECKPOINT)
        for name in ("gpus", "claims", MARKS):
            with suppress(FileNotFoundError):
                shutil.copytree(source / name, target / name, copy_function=copy_file)
    except OSError as error:
        raise PluginError(f"cannot read {source}; run as root") from error
