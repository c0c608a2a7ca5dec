"""The device files that containers need. After a boot, each exists only once a program makes it."""

from collections.abc import Callable

from cdi.nvidia import CAPABILITY_NODE
from plugin.host.children import run_child
from plugin.host.driver import Driver
from plugin.host.proc import Proc
from plugin.inventory.snapshot import GpuSnapshot, MissingFile, Snapshot
from plugin.model.errors import PluginError
from plugin.model.gpu import NVIDIA_DRIVER
from plugin.model.roles import DEVICE_PLUGIN
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Backoff, Clock, Deadline

CONTROL, UVM = "/dev/nvidiactl", "/dev/nvidia-uvm"
_MODPROBE_SECONDS = 30.0


def missing_files(gpu: GpuSnapshot, driver: Driver | None, proc: Proc) -> tuple[MissingFile, ...]:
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


def _capabilities(gpu: GpuSnapshot, proc: Proc) -> dict[str, tuple[str, ...]]:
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
    """Has the driver's nvidia-modprobe make the missing ones, as NVIDIA's libraries do."""

    def __init__(self, scan: Callable[[], Snapshot], status: Status, clock: Clock) -> None:
        self._scan = scan
        self._status = status
        self._clock = clock
        self._backoff = Backoff(1, 60)
        self._not_before = Deadline(0, clock)
        self._loop = Loop("device-files", self._make_missing)
        self._is_needed = False

    def start(self) -> None:
        self._loop.start()

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if self._is_needed or _missing(snapshot):
            self._loop.wake()

    def _make_missing(self) -> float | None:
        self._is_needed = True
        snapshot = self._scan()
        if not (missing := _missing(snapshot)):
            self._is_needed = False
            self._not_before = Deadline(0, self._clock)
            self._backoff.reset()
            self._status.report("device-files")
            return None
        if self._not_before.expired:
            self._not_before = Deadline(self._backoff.next(), self._clock)
            failures = {file: _make(file, snapshot.require_driver()) for file in missing}
            left = _missing(self._scan())
            problems = (
                Problem("DeviceFileMissing", f"{file} ({why or 'nvidia-modprobe made none'})")
                for file, why in failures.items()
                if file in left
            )
            self._status.report("device-files", *problems)
        return self._not_before.remaining


def _missing(snapshot: Snapshot) -> list[MissingFile]:
    known = (gpu for gpu in snapshot.gpus.values() if gpu.has_current_facts)
    return list(dict.fromkeys(file for gpu in known for file in gpu.missing_files))


def _make(file: MissingFile, driver: Driver) -> str:
    """Run nvidia-modprobe for one file, and return its error, if any."""
    argv = ["chroot", driver.dev_root.view, "nvidia-modprobe", *file.modprobe_flags]
    try:
        run_child("`nvidia-modprobe`", argv, Deadline(_MODPROBE_SECONDS))
    except PluginError as error:
        return str(error)
    return ""
