"""Stores the state of the simulated GPUs in a file that all simulator processes share."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from plugin.sim.boards import H100, Board

ROOT_VARIABLE = "GPU_DRA_SIM"
STATE_FILE = "sim/hardware.json"


class Failure(Exception):
    """The simulated hardware refuses a call. The argument names an NVML error, as NOT_FOUND."""


class SimInstance(Struct):
    """A MIG GPU instance on a simulated GPU."""

    gi: int
    profile: str
    start: int
    compute_slices: int = 0
    """The size of its one compute instance; 0 if it has none."""
    busy: bool = False
    """Whether a process is using it."""


class SimGpu(Struct, kw_only=True):
    """One simulated GPU: its model, its current settings and the faults injected into it."""

    address: str
    board: Board = H100
    driver: str | None = "nvidia"
    """The driver at boot. From then on, sysfs has the truth."""
    numa_node: int = 0
    audio: bool = False
    """Whether the card has an audio function, in the GPU's IOMMU group."""
    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    nvlinks: dict[str, int] = {}
    """The number of links, by the address at their other end or by `switch`."""
    mig_enabled: bool = False
    mig_pending: bool | None = None
    """The mode after a reset, if that differs."""
    instances: list[SimInstance] = []
    compute_mode: int = 0
    time_slice: int = 0
    powered_at: float = field(default_factory=lambda: time.time() - 3600)
    """When it was last reset, which is when its energy counter starts."""
    recovery_action: int = 0
    """What the driver says that it needs, as NVML's enum."""
    persistence: Literal["off", "kernel", "daemon"] = "off"
    """Who keeps the GPU initialised. NVML knows of the daemon only if it sees its socket."""
    start_seconds: float = 0
    """How long an open takes while nobody keeps it initialised."""
    faults: dict[str, str] = {}
    """By NVML function, or `*`: `hang`, `crash`, or an error's name such as `NOT_SUPPORTED`.

    With `*`, a hang begins in the open, and so stops NVML's start wherever the GPU is in view.
    """


class State(Struct, kw_only=True):
    """The content of the state file: every GPU, the driver and the host's properties."""

    gpus: dict[str, SimGpu]
    sysfs: str
    dev: str
    driver_version: str | None = None
    missing_functions: list[str] = []
    kernel_faults: dict[str, list[str]] = {}
    privileged: bool = True
    """Whether the daemon may make a mount namespace."""
    has_modprobe: bool = True
    """Whether the host has nvidia-modprobe."""
    persistenced_gpus: list[str] = []
    """The GPUs that nvidia-persistenced knows: those that were there when it started."""


class Hardware:
    """Reads, locks and edits the state file, and keeps the logs that tests inspect."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or Path(os.environ[ROOT_VARIABLE])
        self._path = self.root / STATE_FILE

    def read(self) -> State:
        return msgspec.json.decode(self._path.read_bytes(), type=State)

    def write(self, state: State) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self._path.with_suffix(".new")
        unfinished.write_bytes(msgspec.json.encode(state))
        unfinished.replace(self._path)

    @contextmanager
    def edit(self) -> Iterator[State]:
        with self.lock("hardware"):
            yield (state := self.read())
            self.write(state)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with open(self.root / f"sim/{name}.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def log(self, name: str, line: str) -> None:
        with open(self.root / f"sim/{name}.log", "a") as file:
            file.write(f"{line}\n")

    def logged(self, name: str) -> list[str]:
        path = self.root / f"sim/{name}.log"
        return path.read_text().splitlines() if path.exists() else []


def minor_of(sysfs: Path, address: str) -> int | None:
    """The GPU's minor while it is on nvidia, shown the way the kernel tests' stand-in shows it."""
    nodes = (sysfs / "bus/pci/devices" / address).glob("misc/nvidia*")
    return next((int(node.name.removeprefix("nvidia")) for node in nodes), None)
