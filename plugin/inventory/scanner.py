"""One scan of the node: sysfs, the driver's files, our records and NVML's answers in a snapshot."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from cdi.root import Root
from plugin.host.driver import Driver, DriverFinder
from plugin.host.nvml.client import NvmlError
from plugin.host.proc import INVISIBLE, Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.availability import Circumstances, decide_availability
from plugin.inventory.device_files import missing_files
from plugin.inventory.devices import list_devices
from plugin.inventory.prober import Answers, Prober
from plugin.inventory.problems import gpu_problems, no_gpus
from plugin.inventory.roles import RoleResolver
from plugin.inventory.snapshot import GpuSnapshot, NvmlState, Snapshot
from plugin.inventory.usage import pods_on
from plugin.model.device import Device, DeviceType
from plugin.model.gpu import NVSWITCH, Card, Facts
from plugin.model.iommu import obstacle
from plugin.model.roles import Role
from plugin.model.topology import nvlink_domains
from plugin.runtime.status import Status
from plugin.runtime.watchdog import Watchdog
from plugin.state.gpus import GpuStore


class Scanner:
    """Builds each snapshot. Only the inventory's thread calls `scan`, so it needs no lock."""

    def __init__(
        self,
        *,
        host: Root,
        sysfs: Sysfs,
        proc: Proc,
        drivers: DriverFinder,
        prober: Prober,
        store: GpuStore,
        roles: RoleResolver,
        circumstances: Callable[[], Circumstances],
        status: Status,
        watchdog: Watchdog,
    ) -> None:
        self._host = host
        self._sysfs = sysfs
        self._proc = proc
        self._drivers = drivers
        self._prober = prober
        self._store = store
        self._roles = roles
        self._circumstances = circumstances
        self._status = status
        self._watchdog = watchdog
        self._last_inputs: object = None
        self._last_devices: dict[str, tuple[object, tuple[Device, ...]]] = {}

    def scan(self, before: Snapshot) -> Snapshot:
        """Gives `before` itself, cheaply, if nothing has changed. It never waits for a GPU."""
        with self._watchdog.watch("the scan of the driver's files"):
            driver = self._drivers.current()
        with self._watchdog.watch("the scan of sysfs, /proc and /dev"):
            node = self._circumstances()
            gpus = [self._observe(card) for card in self._sysfs.cards()]
            config = self._roles.reload(gpus)
            gpus = [self._with_files(self._with_role(gpu, node), driver) for gpu in gpus]
            answers = self._ask_nvml(gpus, driver)
            iommufd = self._host.exists("/dev/iommu")
            module = self._sysfs.module_version()
        inputs = (gpus, answers, driver, iommufd, config, module, node)
        if inputs == self._last_inputs:
            return before
        self._last_inputs = inputs

        with self._watchdog.watch("the scan's update of the GPUs' records"):
            gpus = [self._with_answer(gpu, answers, before, node) for gpu in gpus]
            gpus = [self._remember(gpu, position) for position, gpu in enumerate(gpus)]
            gpus = [self._with_files(gpu, driver) for gpu in gpus]
            domains = nvlink_domains(_links(gpus, answers))
            gpus = [self._with_devices(g, before, iommufd, domains.get(g.address)) for g in gpus]
            by_address = {gpu.address: gpu for gpu in decide_availability(gpus, node)}
            snapshot = Snapshot(
                by_address,
                driver,
                self._store.names(),
                node.device_plugin,
                node.server_keeps_counters,
                module,
            )
            self._report(snapshot, answers)
        return before if snapshot == before else snapshot

    def is_current(self, snapshot: Snapshot, device_names: Iterable[str]) -> bool:
        """A quick check, for any thread, that these are sound whole GPUs and are unchanged."""
        for name in device_names:
            gpu = snapshot.gpus.get(snapshot.names[name][0]) if name in snapshot.names else None
            if gpu is None or not self._is_plain_and_unchanged(gpu):
                return False
        return self._drivers.is_unchanged(snapshot.driver)

    def _is_plain_and_unchanged(self, gpu: GpuSnapshot) -> bool:
        if not (gpu.has_current_facts and gpu.availability.is_available):
            return False
        if gpu.facts is None or gpu.facts.mig.enabled or gpu.changes or gpu.missing_files:
            return False
        stored = self._store.get(gpu.address)
        if stored.changes or stored.fault:
            return False
        return self._sysfs.binding(gpu.address) == gpu.binding and not self._mig_layout(gpu)

    def _observe(self, card: Card) -> GpuSnapshot:
        """The GPU as sysfs and our records have it."""
        # A binding and a record from either side of an undo would look like a pre-bound GPU.
        while True:
            stored = self._store.get(card.address)
            binding = self._sysfs.binding(card.address)
            if self._store.get(card.address).changes == stored.changes:
                break
        return GpuSnapshot(
            card,
            binding,
            Role(),
            stored.names,
            stored.facts,
            changes=stored.changes,
            fault=stored.fault,
        )

    def _with_role(self, gpu: GpuSnapshot, node: Circumstances) -> GpuSnapshot:
        """Add its role, the pods that have it, and what stands in the way of passthrough."""
        stored = self._store.get(gpu.address)
        role, next_role = self._roles.resolve(gpu, stored.role)
        if gpu.facts and gpu.facts.is_display_adapter and not gpu.is_prebound:
            role, next_role = replace(role, exclude=True), None
        gpu = replace(gpu, role=role, next_role=next_role, pods=pods_on(gpu, node.holders))
        if role.passthrough != "on-demand" and not gpu.binding.vfio_ready:
            return replace(gpu, neighbours=(), obstacle="")
        neighbours = self._sysfs.neighbours(gpu.card)
        why = obstacle(gpu.card, neighbours, may_move=not gpu.is_prebound)
        if gpu.is_prebound and stored.lost_in_boot and self._roles.may_rebind_any():
            why = "its record was damaged, and a VM may have it; bind it to nvidia, or reboot"
        elif not gpu.is_prebound and not self._proc.sees_host():
            why = why or INVISIBLE
        return replace(gpu, neighbours=neighbours, obstacle=why)

    def _with_files(self, gpu: GpuSnapshot, driver: Driver | None) -> GpuSnapshot:
        return replace(gpu, missing_files=missing_files(gpu, driver, self._proc))

    def _ask_nvml(self, gpus: list[GpuSnapshot], driver: Driver | None) -> Answers:
        if driver is None:
            return self._prober.answers("", {})
        tokens = {
            gpu.address: (gpu.binding, driver.nvml_stamp, self._mig_layout(gpu), not gpu.fault)
            for gpu in gpus
            if gpu.is_on_nvidia
            and not (gpu.role.exclude and self._roles.excludes_slot(gpu.address))
        }
        served = [gpu.address for gpu in gpus if not gpu.role.exclude]
        return self._prober.answers(driver.nvml_library, tokens, served)

    def _mig_layout(self, gpu: GpuSnapshot) -> object:
        return self._proc.mig_layout(gpu.facts.minor) if gpu.facts else frozenset()

    def _with_answer(
        self, gpu: GpuSnapshot, answers: Answers, before: Snapshot, node: Circumstances
    ) -> GpuSnapshot:
        answer = answers.get(gpu.address)
        if isinstance(answer, Facts):
            # The role again, since a rule may select the GPU by what NVML has just told.
            return self._with_role(replace(gpu, facts=answer, nvml=NvmlState.ANSWERED), node)
        if isinstance(answer, NvmlError):
            state = NvmlState.UNLISTED if answer.kind == "missing" else NvmlState.FAILED
            return replace(gpu, nvml=state, nvml_error=str(answer))
        if gpu.address in answers:
            is_repeat = _was_known(before.gpus.get(gpu.address), gpu)
            return replace(gpu, nvml=NvmlState.REPEAT_QUERY if is_repeat else NvmlState.FIRST_QUERY)
        if gpu.is_on_nvidia and not gpu.role.exclude:
            return replace(gpu, nvml=NvmlState.NO_LIBRARY)
        return gpu

    def _remember(self, gpu: GpuSnapshot, position: int) -> GpuSnapshot:
        """Name the GPU if it is new, and store its names, facts and role."""
        numbers = {DeviceType.GPU: gpu.facts.minor} if gpu.facts else {}
        if gpu.is_prebound:
            numbers[DeviceType.VFIO] = position
        names = dict(gpu.names)
        for kind in numbers.keys() - names.keys():
            names[kind] = self._store.free_name(kind, numbers[kind])
        news: dict[str, object] = {"names": names, "facts": gpu.facts}
        if numbers:  # Until it is known what the GPU is, its role is a guess, and binds nobody.
            news["role"] = gpu.role
        if gpu.nvml == NvmlState.ANSWERED:
            news["lost_in_boot"] = None
        self._store.update(gpu.address, **news)
        return replace(gpu, names=names)

    def _with_devices(
        self, gpu: GpuSnapshot, before: Snapshot, iommufd: bool, nvlink: str | None
    ) -> GpuSnapshot:
        """A GPU under dynamic MIG has dozens of devices, so one that is unchanged keeps its own."""
        inputs = (gpu, iommufd, nvlink)
        last_inputs, devices = self._last_devices.get(gpu.address, (None, ()))
        if inputs != last_inputs:
            last = before.gpus.get(gpu.address)
            devices = list_devices(gpu, last, iommufd=iommufd, nvlink=nvlink)
            self._last_devices[gpu.address] = inputs, devices
        return replace(gpu, devices=devices)

    def _report(self, snapshot: Snapshot, answers: Answers) -> None:
        problems = [] if snapshot.gpus else [no_gpus(self._host)]
        problems += gpu_problems(
            snapshot,
            answers,
            module_loaded=snapshot.module_version is not None,
            where_searched=self._drivers.where_searched,
        )
        problems += self._roles.problems(snapshot)
        self._status.report("inventory", *problems)


def _was_known(before: GpuSnapshot | None, now: GpuSnapshot) -> bool:
    """Whether NVML had described the GPU in the binding that it still has."""
    if before is None or before.binding != now.binding:
        return False
    return before.nvml != NvmlState.FIRST_QUERY and before.availability.is_usable


def _links(gpus: list[GpuSnapshot], asked: Answers) -> dict[str, dict[str, int]]:
    """Each GPU's NVLinks. A domain is named after its first GPU, which may be the last to answer.

    So that the name holds from the first answer on, a GPU that NVML has yet to describe keeps its
    place: at the end of any link to it, and on the NVSwitches if GPUs of its model are.
    """
    on_switches = {gpu.card.device_id for gpu in gpus if NVSWITCH in gpu.nvlinks}
    links = {gpu.address: gpu.nvlinks for gpu in gpus if gpu.facts}
    for gpu in gpus:
        if gpu.address in asked and not gpu.facts:
            links[gpu.address] = {NVSWITCH: 1} if gpu.card.device_id in on_switches else {}
    return links
