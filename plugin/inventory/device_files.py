"""The device files that containers need. After a boot, each exists only once a program makes it."""

from collections.abc import Callable

from cdi.nvidia import CAPABILITY_NODE
from plugin.host.children import run_child
from plugin.host.driver import Driver
from plugin.host.proc import Proc
from plugin.inventory.snapshot import Gpu, MissingFile, Snapshot
from plugin.model.errors import PluginError
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.roles import DEVICE_PLUGIN
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Deadline

CONTROL, UVM = "/dev/nvidiactl", "/dev/nvidia-uvm"
_MODPROBE_SECONDS = 30.0


def missing_files(gpu: Gpu, driver: Driver | None, proc: Proc) -> tuple[MissingFile, ...]:
    facts = gpu.facts
    if not (driver and facts) or gpu.binding.driver != NVIDIA_DRIVER or gpu.role.exclude:
        return ()
    present = {node.path for node in driver.shared.device_nodes}
    shared = {CONTROL: ("-c=255",), UVM: ("-u", "-c=0")}
    own: dict[str, tuple[str, ...]] = {f"/dev/nvidia{facts.minor}": (f"-c={facts.minor}",)}
    if gpu.role.api == DEVICE_PLUGIN:  # A CDI spec gives these by number, but the kubelet by path.
        own |= _capabilities(gpu, proc)
    missing = {path: flags for path, flags in own.items() if not driver.dev_root.exists(path)}
    missing |= {path: flags for path, flags in shared.items() if path not in present}
    return tuple(
        MissingFile(path, driver.dev_root.on_host(path), flags) for path, flags in missing.items()
    )


def _capabilities(gpu: Gpu, proc: Proc) -> dict[str, tuple[str, ...]]:
    assert gpu.facts
    found: dict[str, tuple[str, ...]] = {}
    for instance in gpu.facts.mig.usable:
        ids = gpu.facts.minor, instance.gi, instance.ci
        try:
            numbers = proc.mig_capabilities(*ids)
        except PluginError:
            continue  # It has just gone, which NVML is about to say.
        for (_, minor), file in zip(numbers, proc.mig_capability_files(*ids), strict=True):
            found[f"{CAPABILITY_NODE}{minor}"] = ("-f", f"/proc/{file}")
    return found


class DeviceFileMaker:
    """Has the driver's nvidia-modprobe make them, as NVIDIA's libraries do on a host."""

    def __init__(self, refresh: Callable[[], Snapshot], status: Status) -> None:
        self._refresh = refresh
        self._status = status
        self._backoff = Backoff(1, 60)
        self._not_before = Deadline(0)
        self._loop = Loop("device-files", self._pass)
        self._is_needed = False

    def start(self) -> None:
        self._loop.start()

    def follow(self, snapshot: Snapshot) -> None:
        if self._is_needed or _missing(snapshot):
            self._loop.wake()

    def _pass(self) -> float | None:
        self._is_needed = True
        snapshot = self._refresh()
        if not (missing := _missing(snapshot)):
            self._is_needed, self._not_before = False, Deadline(0)
            self._backoff.reset()
            self._status.report("device-files")
            return None
        if self._not_before.expired:
            self._not_before = Deadline(self._backoff.next())
            failures = {file: _make(file, snapshot.require_driver()) for file in missing}
            left = _missing(self._refresh())
            problems = (
                Problem("DeviceFileMissing", f"{file} ({why or 'nvidia-modprobe made none'})")
                for file, why in failures.items()
                if file in left
            )
            self._status.report("device-files", *problems)
        return self._not_before.remaining


def _missing(snapshot: Snapshot) -> list[MissingFile]:
    """Until NVML has answered, a GPU's minor is the last known one, and may be another's by now."""
    known = (gpu for gpu in snapshot.gpus.values() if not (gpu.pending or gpu.reason or gpu.switch))
    return list(dict.fromkeys(file for gpu in known for file in gpu.missing_files))


def _make(file: MissingFile, driver: Driver) -> str:
    """Why that failed, or nothing."""
    argv = ["chroot", driver.dev_root.view, "nvidia-modprobe", *file.modprobe_flags]
    try:
        run_child("our own try", argv, Deadline(_MODPROBE_SECONDS))
    except PluginError as error:
        return str(error)
    return ""
