"""Looks at the host and keeps the snapshot up to date."""

import threading
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from cdi.root import Root
from plugin.host.driver import Driver, DriverFinder
from plugin.host.nvml.client import NvmlError
from plugin.host.proc import INVISIBLE, Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.casting import Casting
from plugin.inventory.device_files import missing_files
from plugin.inventory.ledger import Ledger
from plugin.inventory.offer import offer
from plugin.inventory.prober import Answers, Prober
from plugin.inventory.problems import gpu_problems, no_gpus
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.inventory.usage import Usage
from plugin.model.claim import Allocation
from plugin.model.device import DeviceType
from plugin.model.gpu import NVIDIA_DRIVER, NVSWITCH, Card, Facts
from plugin.model.iommu import obstacle
from plugin.model.roles import Role
from plugin.model.topology import nvlink_domains
from plugin.runtime.status import Problem, Status
from plugin.runtime.timing import Deadline


class Inventory:
    def __init__(
        self,
        *,
        host: Root,
        sysfs: Sysfs,
        proc: Proc,
        drivers: DriverFinder,
        prober: Prober,
        ledger: Ledger,
        casting: Casting,
        usage: Usage,
        status: Status,
    ) -> None:
        self._host = host
        self._sysfs = sysfs
        self._proc = proc
        self._drivers = drivers
        self._prober = prober
        self._ledger = ledger
        self._casting = casting
        self._usage = usage
        self._status = status
        self._lock = threading.Condition(threading.Lock())
        self._listeners: list[Callable[[], None]] = []
        self._inputs: object = None
        self._bases: dict[str, object] = {}
        self.snapshot = Snapshot()
        self.hands_off = prober.hands_off
        self.note_failure = prober.note_failure
        prober.on_answer = self.refresh

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Listeners are told of each new snapshot, and must only wake something."""
        self._listeners.append(listener)

    def watched_paths(self) -> list[str]:
        return [*self._drivers.watched_paths(), *self._casting.watched_paths()]

    def after_current_look(self) -> Snapshot:
        """A look that is under way may be changing the role of a GPU that it saw free."""
        with self._lock:
            return self.snapshot

    def confirm(self, allocations: Iterable[Allocation]) -> Snapshot:
        """A snapshot that is true of these devices now. Mostly that takes only a glance at each."""
        snapshot = self.snapshot
        addresses = (snapshot.names.get(a.device, ("", None))[0] for a in allocations)
        gpus = [snapshot.gpus.get(address) for address in addresses]
        if self._drivers.is_unchanged(snapshot.driver) and all(map(self._is_plain_and_same, gpus)):
            return snapshot
        return self.refresh()

    def _is_plain_and_same(self, gpu: Gpu | None) -> bool:
        """Whether it is a whole GPU on nvidia with nothing amiss, and is still so."""
        if gpu is None or gpu.facts is None or gpu.facts.mig.enabled or gpu.changes:
            return False
        if gpu.why_not or gpu.pending or gpu.missing_files or gpu.binding.driver != NVIDIA_DRIVER:
            return False
        record = self._ledger.get(gpu.address)
        same = self._sysfs.binding(gpu.address) == gpu.binding and not self._mig_layout(gpu)
        return same and not (record.changes or record.verdict)

    def settled_gpu(self, address: str, deadline: Deadline) -> Gpu:
        """The GPU, once NVML has answered about it."""
        with self._lock:
            self._lock.wait_for(lambda: not self.snapshot.gpu(address).pending, deadline.remaining)
            gpu = self.snapshot.gpu(address)
        gpu.require_known()
        return gpu

    def refresh(self) -> Snapshot:
        """Look again. This is cheap when nothing has changed, and never waits for a GPU."""
        with self._lock:
            driver = self._drivers.current()
            seen = list(map(self._observe, self._sysfs.cards()))
            config = self._casting.reload(seen)
            seen = [self._with_files(self._with_role(gpu), driver) for gpu in seen]
            answers = self._ask_nvml(seen, driver)
            iommufd = self._host.exists("/dev/iommu")
            inputs = (seen, answers, driver, iommufd, config, self._sysfs.module_version())
            if inputs == self._inputs:
                return self.snapshot
            self._inputs = inputs

            known = [self._learn(position, gpu, answers) for position, gpu in enumerate(seen)]
            known = [self._with_files(gpu, driver) for gpu in known]
            domains = nvlink_domains(_links(known, answers))
            gpus = {
                gpu.address: self._offer(gpu, iommufd, domains.get(gpu.address)) for gpu in known
            }
            before, self.snapshot = self.snapshot, Snapshot(gpus, driver, self._ledger.names())
            self._status.report("inventory", *self._problems(answers))
            if self.snapshot != before:
                self._lock.notify_all()
                for listener in self._listeners:
                    listener()
            return self.snapshot

    def _offer(self, gpu: Gpu, iommufd: bool, nvlink: str | None) -> Gpu:
        """A GPU under dynamic MIG has dozens of devices, so one that is unchanged keeps its own."""
        before, basis = self.snapshot.gpus.get(gpu.address), (gpu, iommufd, nvlink)
        if before and self._bases.get(gpu.address) == basis:
            return before
        self._bases[gpu.address] = basis
        return offer(gpu, before, iommufd=iommufd, nvlink=nvlink)

    def _observe(self, card: Card) -> Gpu:
        """The GPU as sysfs and our records have it."""
        # A binding and a record from either side of an undo would look like a pre-bound GPU.
        record, before = self._ledger.get(card.address), None
        while before is None or before.changes != record.changes:
            binding = self._sysfs.binding(card.address)
            record, before = self._ledger.get(card.address), record
        return Gpu(
            card,
            binding,
            Role(),
            record.names,
            record.facts,
            changes=record.changes,
            verdict=record.verdict,
        )

    def _with_role(self, gpu: Gpu) -> Gpu:
        record = self._ledger.get(gpu.address)
        role, next_role = self._casting.roles(gpu, record.role)
        if gpu.facts and gpu.facts.is_display_adapter and not gpu.is_prebound:
            role, next_role = replace(role, exclude=True), None
        gpu = replace(gpu, role=role, next_role=next_role, pods=self._usage.pods(gpu))
        if role.passthrough != "on-demand" and not gpu.binding.vfio_ready:
            return replace(gpu, neighbours=(), obstacle="")
        neighbours = self._sysfs.neighbours(gpu.card)
        why = obstacle(gpu.card, neighbours, may_move=not gpu.is_prebound)
        if gpu.is_prebound and record.lost_in_boot and self._casting.may_switch_any():
            why = "its record was damaged, and a VM may have it; bind it to nvidia, or reboot"
        elif not gpu.is_prebound and not self._proc.sees_host():
            why = why or INVISIBLE
        return replace(gpu, neighbours=neighbours, obstacle=why)

    def _with_files(self, gpu: Gpu, driver: Driver | None) -> Gpu:
        return replace(gpu, missing_files=missing_files(gpu, driver, self._proc))

    def _ask_nvml(self, gpus: list[Gpu], driver: Driver | None) -> Answers:
        if driver is None:
            return self._prober.answers("", {})
        tokens = {
            gpu.address: (gpu.binding, driver.nvml_stamp, self._mig_layout(gpu), not gpu.verdict)
            for gpu in gpus
            if gpu.binding.driver == NVIDIA_DRIVER
            and not gpu.switch
            and not (gpu.role.exclude and self._casting.excludes_slot(gpu.address))
        }
        served = [gpu.address for gpu in gpus if not gpu.role.exclude]
        return self._prober.answers(driver.nvml_library, tokens, served)

    def _mig_layout(self, gpu: Gpu) -> object:
        return self._proc.mig_layout(gpu.facts.minor) if gpu.facts else frozenset()

    def _learn(self, position: int, gpu: Gpu, answers: Answers) -> Gpu:
        """Add NVML's answer, name the GPU if it is new, and remember both."""
        answer = answers.get(gpu.address)
        if isinstance(answer, Facts):
            gpu = self._with_role(replace(gpu, facts=answer))
            self._ledger.note(gpu.address, lost_in_boot=None)
        elif isinstance(answer, NvmlError):
            gpu = replace(gpu, reason=str(answer), hidden=answer.kind == "missing")
        elif gpu.address in answers:
            gpu = replace(gpu, pending=True)
        elif gpu.binding.driver == NVIDIA_DRIVER and not gpu.switch and not gpu.role.exclude:
            gpu = replace(gpu, reason="the driver's files are missing")

        numbers = {DeviceType.GPU: gpu.facts.minor} if gpu.facts else {}
        if gpu.is_prebound:
            numbers[DeviceType.VFIO] = position
        new = {k: self._ledger.free_name(k, n) for k, n in numbers.items() if k not in gpu.names}
        # Until it is known what the GPU is, its role is a guess, and binds nobody.
        role = gpu.role if numbers else self._ledger.get(gpu.address).role
        self._ledger.note(gpu.address, names=gpu.names | new, facts=gpu.facts, role=role)
        return replace(gpu, names=gpu.names | new)

    def _problems(self, answers: Answers) -> Iterator[Problem]:
        snapshot = self.snapshot
        if not snapshot.gpus:
            yield no_gpus(self._host)
        yield from gpu_problems(
            snapshot,
            answers,
            module_loaded=self._sysfs.module_version() is not None,
            where_searched=self._drivers.where_searched,
        )
        yield from self._casting.problems(snapshot.gpus.values(), settled=snapshot.settled)


def _links(gpus: list[Gpu], asked: Answers) -> dict[str, dict[str, int]]:
    """Each GPU's NVLinks. A domain is named after its first GPU, which may be the last to answer.

    So that the name holds from the first answer on, a GPU that NVML has yet to describe keeps its
    place: at the end of any link to it, and on the NVSwitches if GPUs of its model are.
    """
    on_switches = {gpu.card.device_id for gpu in gpus if NVSWITCH in gpu.nvlinks}
    links = {gpu.address: gpu.nvlinks for gpu in gpus if gpu.facts}
    for gpu in (gpu for gpu in gpus if gpu.address in asked and not gpu.facts):
        links[gpu.address] = {NVSWITCH: 1} if gpu.card.device_id in on_switches else {}
    return links
