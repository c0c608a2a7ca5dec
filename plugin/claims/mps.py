"""Starts and stops the MPS control daemon of a group of devices."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import dirname
from typing import Protocol

import msgspec

from cdi.files import ensure_content
from plugin.claims.journal import Journal, about
from plugin.claims.locks import Locks
from plugin.claims.plan import Grant, Plan
from plugin.host.children import run_child
from plugin.host.driver import Driver
from plugin.host.mps import CONTROL, READY, MpsFolder, Order
from plugin.host.tools import Tools
from plugin.inventory.inventory import Inventory
from plugin.model.changes import Change, MpsDaemon
from plugin.model.errors import PluginError, Unavailable
from plugin.model.opaque import Mps
from plugin.model.quantity import MIB, parse_quantity
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Deadline, retry

KEEPER = ("-P", "-m", "plugin.host.mps_keeper")
POD_DRIVER_ROOT = "/driver-root"


class Deployments(Protocol):
    """Runs keepers as pods. A child of ours would end with our container."""

    namespace: str | None
    """Where new ones go. None if we are not in a pod ourselves."""

    def create(
        self, name: str, folder: MpsFolder, driver_root: str, deadline: Deadline
    ) -> None: ...

    def delete(self, namespace: str, name: str, deadline: Deadline) -> None:
        """Raises Unavailable until its pod is gone."""


class MpsDaemons:
    kinds: tuple[type[Change], ...] = (MpsDaemon,)

    def __init__(
        self, journal: Journal, inventory: Inventory, tools: Tools, folder: Path, pods: Deployments
    ) -> None:
        self._journal = journal
        self._inventory = inventory
        self._tools = tools
        self._folder = folder
        self._pods = pods
        self._locks = Locks("MPS daemon")

    def apply(self, plan: Plan, deadline: Deadline) -> None:
        for name in dict.fromkeys(grant.mps for grant in plan.held if grant.mps):
            grants = [grant for grant in plan.held if grant.mps == name]
            with about(grants[0]):
                self._ensure(plan, name, grants, deadline)

    def undo(self, _address: str, change: MpsDaemon, deadline: Deadline) -> None:
        folder = MpsFolder(self._folder / change.id)

        def ended() -> None:
            if change.namespace:
                self._pods.delete(change.namespace, change.id, deadline)
            if folder.has_keeper():
                raise Unavailable("it is still running")

        with self._locks.hold([change.id], deadline):  # Each of its GPUs comes here.
            folder.order.unlink(missing_ok=True)
            retry(ended, deadline.share(0.5), longest=0.3)
            if driver := self._inventory.snapshot.driver:
                with suppress(PluginError, OSError):  # A daemon whose keeper was killed.
                    if (folder.pipe / "control").exists():
                        folder.tell(self._tools, driver.files, "quit", deadline.share(0.25))
            if os.path.ismount(folder.shm):
                run_child("`umount`", ["umount", "--lazy", str(folder.shm)], deadline)
            shutil.rmtree(folder.path, ignore_errors=True)

    def _ensure(self, plan: Plan, name: str, grants: Sequence[Grant], deadline: Deadline) -> None:
        driver, folder = self._inventory.snapshot.require_driver(), MpsFolder(self._folder / name)
        self._tools.program(driver.files, CONTROL)
        change = self._journal.find(grants[0].address, MpsDaemon, name)
        if plan.adopted or (change and change.done):
            with suppress(PluginError, OSError):
                folder.ping(self._tools, driver.files, deadline.share(0.25))
                return

        change = MpsDaemon(id=name, namespace=change.namespace if change else self._pods.namespace)
        order = self._order(grants, driver, deadline, in_pod=bool(change.namespace))
        for grant in grants:
            self._journal.begin(grant.address, change, plan.claim.ref)
        try:
            self._start(change, folder, order, driver, deadline)
        except OSError as error:
            raise PluginError(f"cannot start MPS in {folder.path}: {error.strerror}") from error
        for grant in grants:
            self._journal.finish(grant.address, change)

    def _start(
        self, change: MpsDaemon, folder: MpsFolder, order: Order, driver: Driver, deadline: Deadline
    ) -> None:
        for path in (folder.pipe, folder.log):
            path.mkdir(parents=True, exist_ok=True)
        folder.pipe.chmod(0o755)
        if not (running := folder.has_keeper()):
            folder.status.unlink(missing_ok=True)
        ensure_content(folder.order, msgspec.json.encode(order))
        if change.namespace:
            folder.shm.mkdir(exist_ok=True)
            if not os.path.ismount(folder.shm):
                argv = ["mount", "-t", "tmpfs", "-o", "nosuid,nodev,noexec", "shm", str(folder.shm)]
                run_child("`mount`", argv, deadline)
            retry(
                lambda: self._pods.create(change.id, folder, driver.files.root.host, deadline),
                deadline,
            )
        elif not running:
            quiet = subprocess.DEVNULL
            keeper = subprocess.Popen(
                [sys.executable, *KEEPER, folder.path],
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                cwd="/",
                start_new_session=True,
            )
            spawn("mps-keeper", keeper.wait)

        def answers() -> None:
            if (answer := folder.said()) not in ("", READY):
                raise PluginError(f"MPS does not start: {answer}")
            if answer:
                with suppress(PluginError):  # It may have just died, and be on its way back.
                    return folder.ping(self._tools, driver.files, deadline)
            where = (
                f"its pod in the namespace {change.namespace}" if change.namespace else folder.log
            )
            raise Unavailable(f"the MPS daemon has not started; see {where}")

        retry(answers, deadline, longest=0.1)
        for command in order.commands:
            folder.confirm(self._tools, driver.files, command, deadline)

    def _order(
        self, grants: Sequence[Grant], driver: Driver, deadline: Deadline, *, in_pod: bool
    ) -> Order:
        assert grants[0].sharing
        config, uuids = grants[0].sharing.mps_config or Mps(), []
        for grant in grants:
            gpu = self._inventory.settled_gpu(grant.address, deadline)
            gpu.device(grant.allocation.device)
            assert gpu.facts
            if config.multi_user and float(gpu.facts.compute_capability or 7) < 7:
                raise PluginError("multiUser needs compute capability 7.0; remove it")
            instance = gpu.facts.mig.instance_at(grant.placement)
            uuids.append(str(instance.uuid) if instance else gpu.facts.uuid)
        uuids.sort()
        root = POD_DRIVER_ROOT if in_pod else driver.files.root.view
        commands = tuple(_commands(config, uuids))
        return Order(root, dirname(driver.files.nvml), tuple(uuids), commands, config.multi_user)


def _commands(config: Mps, uuids: list[str]) -> Iterator[str]:
    if (threads := config.default_active_thread_percentage) is not None:
        yield f"set_default_active_thread_percentage {threads}"
    limits: dict[str, object] = dict.fromkeys(uuids, config.default_pinned_device_memory_limit)
    keys = {str(index): uuid for index, uuid in enumerate(uuids)} | {uuid: uuid for uuid in uuids}
    for key, limit in (config.default_per_device_pinned_memory_limit or {}).items():
        if key not in keys:
            raise PluginError(
                f"defaultPerDevicePinnedMemoryLimit names {key!r}; use one of {', '.join(keys)}"
            )
        limits[keys[key]] = limit
    # By position in CUDA_VISIBLE_DEVICES: the daemon is known to ignore a limit set by UUID.
    for index, amount in enumerate(limits.values()):
        if amount is not None:
            mebibytes = parse_quantity(str(amount)) // MIB
            yield f"set_default_device_pinned_mem_limit {index} {mebibytes}M"
