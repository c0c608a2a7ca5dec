"""What the driver contract needs of a node's GPUs, and the simulator's way of providing it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from plugin.sim.node import SimNode
from plugin.sim.sandbox import Sandbox
from tests.support import health


class Open(NamedTuple):
    """One start of NVML, in a worker or in nvidia-smi, as one GPU saw it."""

    pid: int
    program: str
    address: str


class Settings(NamedTuple):
    time_slice: int = 0
    compute_mode: int = 0
    mig_mode: bool = False
    mig_instances: int = 0


class Gpus(ABC):
    """H100s with no persistence mode, and a sandbox on them whose daemon has not started."""

    def __init__(self, node: SimNode, sandbox: Sandbox) -> None:
        self.node, self.sandbox, self.addresses = node, sandbox, node.addresses

    def start(self, *flags: str, offering: tuple[int, ...] | None = None) -> None:
        """Start the daemon, and wait until it offers these whole GPUs; by default, all."""
        numbers = range(len(self.addresses)) if offering is None else offering
        self.sandbox.start(*flags)
        self.wait_for_offer(*numbers)

    def wait_for_offer(self, *numbers: int) -> None:
        def offered():
            devices = self.sandbox.devices().keys() - health.taints(self.sandbox).keys()
            return {name for name in devices if "-mig-" not in name}

        wanted = {f"gpu-{number}" for number in numbers}
        self.sandbox.wait_for(lambda: offered() == wanted, f"exactly {wanted} on offer")

    def wait_until_closed(self) -> None:
        self.sandbox.wait_for(lambda: not any(map(self.is_open, self.addresses)), "closed GPUs")

    def workers(self, address: str, since: int = 0) -> int:
        """How many have opened the GPU, after the first `since` opens."""
        opens = self.opens()[since:]
        return sum(o.address == address and o.program != "nvidia-smi" for o in opens)

    @abstractmethod
    def opens(self) -> list[Open]: ...

    @abstractmethod
    def is_open(self, address: str) -> bool: ...

    @abstractmethod
    def listeners(self, address: str) -> int:
        """How many have ever asked for its XIDs."""

    @abstractmethod
    def settings(self, address: str) -> Settings: ...

    @abstractmethod
    def persistence(self, address: str) -> str:
        """`off`, `kernel` or `daemon`."""

    @abstractmethod
    def keep_initialised(self, forms: dict[str, str]) -> None:
        """Run nvidia-persistenced in the driver's root, and give each GPU that form of the mode."""

    @abstractmethod
    def hang(self, address: str, hangs: bool = True) -> None: ...

    @abstractmethod
    def hide(self, address: str, hidden: bool = True) -> None:
        """Have NVML leave it out, as it does one that is drained or does not start."""

    @abstractmethod
    def slow_down(self, seconds: float) -> None:
        """Have each cold open take this long."""

    @abstractmethod
    def send_xid(self, address: str, xid: int) -> None:
        """To NVML's listeners, and not to the kernel's log."""

    @abstractmethod
    def forbid_namespaces(self) -> None:
        """Takes effect when the daemon next starts."""


class SimGpus(Gpus):
    def opens(self):
        rows = map(str.split, self.node.hardware.logged("opens"))
        return [Open(int(pid), program, address) for pid, program, address in rows]

    def is_open(self, address):
        return health.is_open(self.node, address)

    def listeners(self, address):
        return health.nvml_calls(self.node, "watch", address)

    def settings(self, address):
        gpu = self.node.hardware.read().gpus[address]
        return Settings(gpu.time_slice, gpu.compute_mode, gpu.mig_enabled, len(gpu.instances))

    def persistence(self, address):
        return self.node.hardware.read().gpus[address].persistence

    def keep_initialised(self, forms):
        for address, form in forms.items():
            health.alter(self.node, address, persistence=form)
        self.node.start_persistenced()

    def hang(self, address, hangs=True):
        health.alter(self.node, address, faults={"*": "hang"} if hangs else {})

    def hide(self, address, hidden=True):
        health.alter(self.node, address, faults={"*": "NOT_FOUND"} if hidden else {})

    def slow_down(self, seconds):
        for address in self.addresses:
            health.alter(self.node, address, start_seconds=seconds)

    def send_xid(self, address, xid):
        self.node.hardware.log("xids", f"{address} {xid}")

    def forbid_namespaces(self):
        with self.node.hardware.edit() as state:
            state.privileged = False
