"""Starts and stops the MPS control daemon of a group of devices."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from posixpath import dirname

import msgspec
from msgspec.structs import replace

from cdi.files import ensure_content
from cdi.spec import Edits, Mount
from plugin.claims.plan import ClaimPlan, Phase, PlannedDevice
from plugin.claims.step import Step, StepContext, errors_about
from plugin.claims.steps.mps_pods import POD_DRIVER_ROOT, SUPERVISOR, MpsPods
from plugin.host.children import run_child
from plugin.host.driver import Driver
from plugin.host.mps import CONTROL, READY, MpsFolder, MpsSpec
from plugin.model.changes import HardwareChange
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.model.opaque import Mps
from plugin.model.quantity import MIB, parse_quantity
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Deadline, retry

_PIPE_IN_CONTAINER = "/tmp/nvidia-mps"
_POD_CHECK_SECONDS = 0.5


class MpsDaemon(HardwareChange, frozen=True):
    """We started an MPS control daemon."""

    kind = "MpsDaemon"
    spans_gpus = True
    outlives_boot = True  # Its Deployment and its files do.

    id: str
    namespace: str | None = None
    """That of its Deployment, if it has one."""

    @property
    def key(self) -> object:
        return self.id

    @property
    def undo_action(self) -> str:
        return f"stop the MPS daemon {self.id}"


class MpsStep(Step):
    """Runs one daemon for the devices that took the same entry of MPS configuration.

    The daemon's supervisor runs in a pod, or outside Kubernetes in a session of its own.
    """

    kinds = (MpsDaemon,)

    def __init__(self, context: StepContext) -> None:
        super().__init__(context)
        self._tools = context.tools
        self._pods = MpsPods(context.api, context.settings, context.settings.node_name)

    def is_needed(self, plan: ClaimPlan) -> bool:
        return any(device.mps for device in plan.held)

    def review(self, plan: ClaimPlan) -> ClaimPlan:
        return replace(plan, devices=tuple(_with_daemon(device, plan) for device in plan.devices))

    def apply(self, plan: ClaimPlan, deadline: Deadline) -> None:
        for name in dict.fromkeys(device.mps for device in plan.held if device.mps):
            devices = [device for device in plan.held if device.mps == name]
            with errors_about(devices[0]):
                self._ensure(plan, name, devices, deadline)

    def container_edits(self, _plan: ClaimPlan, device: PlannedDevice) -> Edits:
        if device.mps is None:
            return Edits()
        folder = self._folder(device.mps)
        if not folder.pipe.is_dir():
            raise Busy(f"the MPS daemon's folder {folder.pipe} is gone")
        # A daemon that is not in a pod has the host's own shared memory.
        shm = str(folder.shm) if folder.shm.is_dir() else "/dev/shm"
        options = ("rw", "nosuid", "nodev", "bind")
        return Edits(
            env=(f"CUDA_MPS_PIPE_DIRECTORY={_PIPE_IN_CONTAINER}",),
            mounts=(
                Mount(str(folder.pipe), _PIPE_IN_CONTAINER, options),
                Mount(shm, "/dev/shm", options),
            ),
        )

    def undo(self, _address: str, change: MpsDaemon, deadline: Deadline) -> None:
        folder = self._folder(change.id)

        def require_ended() -> None:
            if change.namespace:
                self._pods.delete(change.namespace, change.id, deadline)
            if folder.has_supervisor():
                raise Unavailable("it is still running")

        folder.spec.unlink(missing_ok=True)
        retry(require_ended, deadline.share(0.5), longest=0.3)
        if driver := self.inventory.snapshot.driver:
            with suppress(PluginError, OSError):  # A daemon whose supervisor was killed.
                if (folder.pipe / "control").exists():
                    folder.tell(self._tools, driver.files, "quit", deadline.share(0.25))
        if os.path.ismount(folder.shm):
            run_child("`umount`", ["umount", "--lazy", str(folder.shm)], deadline)
        shutil.rmtree(folder.path, ignore_errors=True)

    def _folder(self, name: str) -> MpsFolder:
        return MpsFolder(self.context.settings.data_dir / "mps" / name)

    def _ensure(
        self, plan: ClaimPlan, name: str, devices: Sequence[PlannedDevice], deadline: Deadline
    ) -> None:
        driver, folder = self.inventory.snapshot.require_driver(), self._folder(name)
        self._tools.program(driver.files, CONTROL)  # Its absence is an error before any change.
        last = self.changes.find(devices[0].address, MpsDaemon, name)
        if plan.phase == Phase.ADOPTED or (last and last.done):
            with suppress(PluginError, OSError):
                folder.ping(self._tools, driver.files, deadline.share(0.25))
                return

        change = MpsDaemon(id=name, namespace=last.namespace if last else self._pods.namespace)
        spec = self._spec(devices, driver, deadline, in_pod=bool(change.namespace))
        addresses = [device.address for device in devices]
        self.changes.begin(change, plan.owner, *addresses)
        try:
            self._start(change, folder, spec, driver, deadline)
            self._wait_until_ready(change, folder, driver, deadline)
            for command in spec.commands:
                folder.confirm(self._tools, driver.files, command, deadline)
        except OSError as error:
            raise PluginError(f"cannot start MPS in {folder.path}: {error.strerror}") from error
        self.changes.finish(change, *addresses)

    def _start(
        self,
        change: MpsDaemon,
        folder: MpsFolder,
        spec: MpsSpec,
        driver: Driver,
        deadline: Deadline,
    ) -> None:
        for path in (folder.pipe, folder.log):
            path.mkdir(parents=True, exist_ok=True)
        folder.pipe.chmod(0o755)
        if not (running := folder.has_supervisor()):
            folder.status.unlink(missing_ok=True)
        ensure_content(folder.spec, msgspec.json.encode(spec))
        if change.namespace:
            folder.shm.mkdir(exist_ok=True)
            if not os.path.ismount(folder.shm):
                argv = ["mount", "-t", "tmpfs", "-o", "nosuid,nodev,noexec", "shm", str(folder.shm)]
                run_child("`mount`", argv, deadline)
            root = driver.files.root.host
            retry(lambda: self._pods.create(change.id, folder, root, deadline), deadline)
        elif not running:
            supervisor = subprocess.Popen(
                [sys.executable, *SUPERVISOR, folder.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            spawn("mps-supervisor", supervisor.wait)

    def _wait_until_ready(
        self, change: MpsDaemon, folder: MpsFolder, driver: Driver, deadline: Deadline
    ) -> None:
        where = f"its pod in the namespace {change.namespace}" if change.namespace else folder.log
        next_pod_check = Deadline(_POD_CHECK_SECONDS)

        def require_ready() -> None:
            nonlocal next_pod_check
            if (answer := folder.said()) not in ("", READY):
                raise PluginError(f"MPS does not start: {answer}")
            if answer:
                with suppress(PluginError):  # It may have just died, and be on its way back.
                    return folder.ping(self._tools, driver.files, deadline)
            elif change.namespace and next_pod_check.expired:
                next_pod_check = Deadline(_POD_CHECK_SECONDS)
                self._pods.require_admitted(change.namespace, change.id, deadline.share(0.25))
            raise Unavailable(f"the MPS daemon has not started; see {where}")

        retry(require_ready, deadline, longest=0.1)

    def _spec(
        self, devices: Sequence[PlannedDevice], driver: Driver, deadline: Deadline, *, in_pod: bool
    ) -> MpsSpec:
        assert devices[0].sharing
        config = devices[0].sharing.mps_config or Mps()
        uuids = []
        for device in devices:
            gpu = self.inventory.wait_for_gpu(device.address, deadline)
            gpu.require_device(device.name)
            assert gpu.facts
            if config.multi_user and float(gpu.facts.compute_capability or 7) < 7:
                raise PluginError("multiUser needs compute capability 7.0; remove it")
            instance = gpu.facts.mig.instance_at(device.placement)
            uuids.append(str(instance.uuid) if instance else gpu.facts.uuid)
        uuids.sort()
        root = POD_DRIVER_ROOT if in_pod else driver.files.root.view
        commands = tuple(_commands(config, uuids))
        return MpsSpec(root, dirname(driver.files.nvml), tuple(uuids), commands, config.multi_user)


def _with_daemon(device: PlannedDevice, plan: ClaimPlan) -> PlannedDevice:
    if device.allocation.admin or not device.sharing or device.sharing.strategy != "MPS":
        return device
    if device.allocation.share_id:
        message = "MPS would lock out those who share it; ask for a GPU with no shares"
        raise PluginError(message).about(device)
    # Devices that took the same entry of configuration have the very same object.
    group = ",".join(other.name for other in plan.devices if other.config is device.config)
    return replace(device, mps=f"{plan.uid}-{hashlib.sha256(group.encode()).hexdigest()[:5]}")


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
