"""What should be true of the node, and the checks of it. They read only what a user could."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from plugin.model.claim_ref import ClaimRef
from plugin.sim.container import create_container
from plugin.sim.node import SimNode
from plugin.sim.sandbox import Sandbox
from tests.rigs.model.world import DIVIDED, GPUS, KINDS, LONG, ON_DEMAND, PREBOUND, Kind
from tests.support.dividing import hardware
from tests.support.health import is_open, taints
from tests.support.machine import Binding
from tests.support.probes import Probes
from tests.support.traces import leftovers

NVIDIA, VFIO = Binding("nvidia"), Binding("vfio-pci", "vfio-pci")
THEIR_PROFILE = "1g.10gb"

Breach = tuple[int, str]
"""A promise's number, and how it is broken."""


class Broken(AssertionError):
    def __init__(self, promise: int, how: str) -> None:
        super().__init__(f"promise {promise}: {how}")
        self.promise = promise


@dataclass(eq=False)
class Pod:
    ref: ClaimRef
    kind: Kind
    ids: list[str] | None = None
    """Its CDI ids while it is known to be prepared. After a lost answer, it may or may not be."""


@dataclass
class Model:
    pods: list[Pod] = field(default_factory=list)
    ended: list[Pod] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    """As the administrator, or the boot, left each GPU."""
    instances: set[int] = field(default_factory=set)
    """Where the administrator's MIG instances start."""
    faults: dict[int, int | str] = field(default_factory=dict)
    """An XID, or `hung`."""
    has_driver: bool = True

    def boot(self) -> None:
        self.bindings = [VFIO if gpu == PREBOUND else NVIDIA for gpu in GPUS]
        self.instances, self.faults = set(), {}

    def on(self, gpu: int) -> list[Pod]:
        return [pod for pod in self.pods if pod.kind.gpu == gpu]

    def is_certain(self, gpu: int) -> bool:
        return all(pod.ids for pod in self.on(gpu))

    def has(self, kind: Kind) -> bool:
        """Whether the node has this device, faults and other claims aside."""
        driver = "vfio-pci" if "vfio" in kind.device else "nvidia"
        in_the_way = kind.gpu == DIVIDED and self.instances & set(kind.span)
        usable = not in_the_way or kind.profile == THEIR_PROFILE
        return self.bindings[kind.gpu].driver == driver and usable

    def can_serve(self, pod: Pod) -> bool:
        rivals = [p for p in self.pods if p is not pod and p.kind.collides_with(pod.kind)]
        return self.has(pod.kind) and pod.kind.gpu not in self.faults and not rivals


class Judge:
    def __init__(self, node: SimNode, sandbox: Sandbox, model: Model, probes: Probes) -> None:
        self._node, self._sandbox, self._model, self._probes = node, sandbox, model, probes
        self._addresses = node.addresses
        self._writes_seen = 0

    def eventually(self, check: Callable[[], Breach | None]) -> None:
        """The daemon follows the node with a delay, so only a breach that lasts counts."""
        deadline = time.monotonic() + self._sandbox.patience
        while breach := check():
            if time.monotonic() > deadline:
                raise Broken(*breach)
            time.sleep(0.05)

    def settle(self) -> None:
        self.eventually(lambda: min(self._breaches(), default=None))
        self._check_writes()

    def check_answer(self, pod: Pod) -> None:
        """Right after prepare has succeeded, with no waiting."""
        for other in self._model.pods:
            if other is not pod and other.ids and other.kind.collides_with(pod.kind):
                raise Broken(4, f"{pod.ref} was prepared while {other.ref} has the GPU")
        if lack := self._lack(pod):
            raise Broken(5, f"{pod.ref} was prepared, but {lack}")

    def _binding(self, gpu: int) -> Binding:
        kernel, address = self._node.kernel, self._addresses[gpu]
        return Binding(kernel.driver_of(address), kernel.override_of(address))

    def _layout(self) -> dict[int, str]:
        return {i.start: i.profile for i in hardware(self._node, DIVIDED).instances}

    def _lack(self, pod: Pod) -> str | None:
        kind, address = pod.kind, self._addresses[pod.kind.gpu]
        if (driver := self._binding(kind.gpu).driver) != ("vfio-pci" if kind.vm else "nvidia"):
            return f"its GPU is on {driver}"
        if kind.profile and self._layout().get(kind.span.start) != kind.profile:
            return "its MIG instance does not exist"
        if kind.sliced and hardware(self._node, kind.gpu).time_slice != LONG:
            return "its time slice is not set"
        try:
            nodes = create_container(self._sandbox.cdi_dir, pod.ids).nodes
        except LookupError as error:
            return str(error)
        gpus = {n for n in nodes if n.removeprefix("/dev/nvidia").lstrip("/devfio").isdecimal()}
        group, minor = self._node.kernel.group_of(address), self._node.minor_of(address)
        own = f"/dev/vfio/{group}" if kind.vm else f"/dev/nvidia{minor}"
        return None if gpus == {own} else f"its spec grants {gpus}, not {own}"

    def _check_writes(self) -> None:
        writes = self._node.hardware.logged("writes")
        news, self._writes_seen = writes[self._writes_seen :], len(writes)
        for write in news:
            if self._addresses[ON_DEMAND] not in write or self._model.bindings[ON_DEMAND] == VFIO:
                raise Broken(2, f"a write to a GPU that was not ours to switch: {write}")
        if early := self._node.hardware.logged("unrecorded"):
            raise Broken(2, f"a write while no record on disk had the way back: {early[0]}")

    def _breaches(self) -> Iterator[Breach]:
        model, tainted = self._model, taints(self._sandbox)
        offer = {n: d for n, d in self._sandbox.devices().items() if n not in tainted}
        for gpu in GPUS:
            if offer.get(f"gpu-vfio-{gpu}", {}).get("type") == "vfio":
                if self._binding(gpu).driver != "vfio-pci" or model.bindings[gpu] != VFIO:
                    yield 1, f"gpu-vfio-{gpu} is on offer, though its GPU is not pre-bound"
                if f"gpu-{gpu}" in offer:
                    yield 4, f"GPU {gpu} is on offer both to VMs and to containers"
            if model.is_certain(gpu):
                yield from self._hardware_breaches(gpu, offer)
            if model.faults.get(gpu) != "hung":
                yield from self._offer_breaches(gpu, offer)
                idle = not model.on(gpu) and self._node.minor_of(self._addresses[gpu]) is not None
                if idle and self._is_open(gpu):
                    yield 10, f"GPU {gpu} is kept open, though no container has it"
        if any(self._layout().get(start) != THEIR_PROFILE for start in model.instances):
            yield 3, "an administrator's MIG instance is gone"
        for pod in model.pods:
            if pod.ids and pod.kind.gpu not in model.faults and (lack := self._lack(pod)):
                yield 5, f"{pod.ref} is prepared, but {lack}"
        for path in leftovers(self._sandbox):
            if any(pod.ref.uid in str(path) for pod in model.ended):
                yield 6, f"an unprepared claim has left {path.name}"
        if (status := self._probes.get("/readyz")[0]) != (200 if model.has_driver else 503):
            yield 8, f"/readyz says {status} with{'' if model.has_driver else 'out'} a driver"

    def _is_open(self, gpu: int) -> bool:
        try:
            return is_open(self._node, self._addresses[gpu])
        except FileNotFoundError:  # It is just being bound or unbound.
            return False

    def _hardware_breaches(self, gpu: int, offer: dict) -> Iterator[Breach]:
        """It is as it was found, but for what the claims on it need."""
        model, actual = self._model, hardware(self._node, gpu)
        kinds = [pod.kind for pod in model.on(gpu)]
        if not any(k.switches for k in kinds) and self._binding(gpu) != model.bindings[gpu]:
            yield 2, f"GPU {gpu} has {self._binding(gpu)}, and had {model.bindings[gpu]}"
        starts = {kind.span.start for kind in kinds if kind.profile}
        starts |= model.instances if gpu == DIVIDED else set()
        owed = (
            {instance.start for instance in actual.instances} - starts
            or (actual.mig_enabled and not starts)
            or (actual.time_slice and not any(kind.sliced for kind in kinds))
        )
        if owed and gpu not in model.faults:
            yield 6, f"a change to GPU {gpu} has outlived its claim"
        elif owed and any(name.startswith(f"gpu-{gpu}") for name in offer):
            yield 6, f"GPU {gpu} is on offer, though an undo on it has not finished"

    def _offer_breaches(self, gpu: int, offer: dict) -> Iterator[Breach]:
        model = self._model
        if not model.has_driver and any(pod.kind.switches for pod in model.on(gpu)):
            return  # It may be listed or not: either way its claim has it.
        for kind in (kind for kind in KINDS.values() if kind.gpu == gpu):
            if (wanted := model.has(kind) and gpu not in model.faults) != (kind.device in offer):
                yield 8, f"{kind.device} is {'not ' if wanted else 'still '}on offer"
