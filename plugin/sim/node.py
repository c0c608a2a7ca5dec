"""A simulated GPU node: a folder that is laid out like a host's `/`."""

import fcntl
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from plugin.host import persistence
from plugin.model.gpu import is_vfio_driver
from plugin.sim.driver import install_files
from plugin.sim.hardware import ROOT_VARIABLE, Hardware, SimGpu, State, minor_of
from plugin.sim.kernel import AUDIO_CLASS, GPU_CLASS, Kernel, make_node
from plugin.sim.mig import CAPS_MAJOR, Mig
from plugin.sim.programs import PERSISTENCED_PID, PROGRAMS, show_persistenced

DRIVER_ROOT = "/run/nvidia/driver"
DRIVER_VERSION = "570.133.20"

_BUSES = (0x1A, 0x3B, 0x4A, 0x61, 0x86, 0x9A, 0xB3, 0xCA)
_PROGRAM = """\
#!/bin/sh
exec "$GPU_DRA_SIM_PYTHON" -P -m plugin.sim.programs {name} "$@"
"""
_SITE = """\
import sys

if "plugin.host.nvml.worker" in sys.orig_argv:
    from plugin.sim.nvml import install

    install()
"""


def h100s(count: int, prebound: Sequence[int] = ()) -> list[SimGpu]:
    """GPUs over two NUMA nodes. Those at the `prebound` positions boot on vfio-pci."""
    return [
        SimGpu(
            address=f"{position // 8:04x}:{_BUSES[position % 8]:02x}:00.0",
            numa_node=position % 8 // 4,
            driver="vfio-pci" if position in prebound else "nvidia",
        )
        for position in range(count)
    ]


class SimNode:
    """Builds a simulated node, and acts on it as an administrator or a reboot would."""

    def __init__(self, root: Path) -> None:
        """Open the existing node in `root`. `build` makes a new one."""
        self.root = root
        self.hardware = Hardware(root)
        self.kernel = Kernel(self.hardware)
        self.driver_root = root / DRIVER_ROOT.lstrip("/")

    @classmethod
    def build(
        cls,
        root: Path,
        gpus: Sequence[SimGpu],
        *,
        driver_version: str | None = DRIVER_VERSION,
        iommu: bool = True,
        iommufd: bool = False,
        real_nodes: bool = False,
    ) -> "SimNode":
        """`real_nodes` makes character devices, which need root and which a runtime needs."""
        node = cls(root)
        kernel = node.kernel
        by_address = {gpu.address: gpu for gpu in gpus}
        node.hardware.write(State(gpus=by_address, sysfs=str(kernel.sys), dev=str(kernel.dev)))
        for folder in ("dev", "sys/bus/pci/devices", "sys/kernel/iommu_groups"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        if real_nodes:
            os.mknod(kernel.dev / "null", 0o020666, os.makedev(1, 3))
        if iommufd:
            make_node(kernel.dev / "iommu")
        node.put("sim/site/sitecustomize.py", _SITE)
        names = {f"\t{gpu.board.device_id:04x}  {gpu.board.pci_name}\n" for gpu in gpus}
        node.put("usr/share/misc/pci.ids", "#\n10de  NVIDIA Corporation\n" + "".join(sorted(names)))
        for program in PROGRAMS:
            node.put(f"sim/bin/{program}", _PROGRAM.format(name=program)).chmod(0o755)
        node.put("proc/2/stat", "2 (kthreadd) S 0 0 0 0 -1 2129984 0\n")
        node.put("proc/devices", f"Character devices:\n{CAPS_MAJOR:3} nvidia-caps\n")
        node.new_boot_id()
        for position, gpu in enumerate(gpus):
            node._plug_in(gpu, group=20 + position if iommu else None)
        if driver_version is not None:
            install_files(node.driver_root, driver_version)
            node.load_driver(driver_version)
        if any(gpu.persistence == "daemon" for gpu in gpus):
            node.start_persistenced()
        return node

    @property
    def addresses(self) -> list[str]:
        return list(self.hardware.read().gpus)

    @property
    def environment(self) -> dict[str, str]:
        """Variables that put a daemon on this node."""
        return {
            ROOT_VARIABLE: str(self.root),
            "PYTHONPATH": str(self.root / "sim/site"),
            "PATH": f"{self.root}/sim/bin:{os.environ.get('PATH', os.defpath)}",
            "GPU_DRA_SIM_PYTHON": sys.executable,
            "HOST_ROOT": str(self.root),
            "HOST_PREFIX": str(self.root),
            "SYSFS_ROOT": str(self.kernel.sys),
            "NVIDIA_DRIVER_ROOT": DRIVER_ROOT,
        }

    def put(self, path: str, text: str) -> Path:
        """Write a file at a path on the node, so that no reader sees half of it."""
        target = self.root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.with_suffix(".new").write_text(text)
        return target.with_suffix(".new").replace(target)

    def minor_of(self, address: str) -> int | None:
        return minor_of(self.kernel.sys, address)

    def mig(self, address: str) -> Mig:
        """Divide a GPU as an administrator would."""
        return Mig(self.hardware, address)

    def new_boot_id(self) -> None:
        self.put("proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self.put("dev/kmsg", "")

    def reboot(self) -> None:
        """Stop the daemon first. Every function returns to the driver that it boots on."""
        version = self.hardware.read().driver_version
        self.kernel.unload_nvidia()
        for gpu in self.hardware.read().gpus.values():
            self.rebind(gpu.address, gpu.driver if is_vfio_driver(gpu.driver) else None)
            if gpu.audio and not is_vfio_driver(gpu.driver):
                self.rebind(f"{gpu.address[:-1]}1", "snd_hda_intel")
        self.new_boot_id()
        if version:
            self.load_driver(version)

    def load_driver(self, version: str) -> None:
        """Load the nvidia module, which takes the GPUs that boot on it and are free."""
        with self.hardware.edit() as state:
            state.driver_version = version
        self.kernel.load_module("nvidia")
        self.put("sys/module/nvidia/version", f"{version}\n")
        for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"):
            make_node(self.kernel.dev / name)
        for address, gpu in state.gpus.items():
            if gpu.driver == "nvidia" and not self.kernel.driver_of(address):
                self.kernel.bind("nvidia", address)

    def remove_driver(self) -> None:
        self.kernel.unload_nvidia()
        with self.hardware.edit() as state:
            state.driver_version = None
        shutil.rmtree(self.driver_root, ignore_errors=True)

    def rebind(self, address: str, driver: str | None) -> None:
        """Move a function as an administrator would."""
        if current := self.kernel.driver_of(address):
            self.kernel.unbind(current, address)
        self.kernel.set_override(address, driver if is_vfio_driver(driver) else None)
        if driver:
            self.kernel.load_module(driver)
            self.kernel.bind(driver, address)

    @contextmanager
    def holding(self, path: str, *, pid: int, name: str) -> Iterator[None]:
        """Have a process on the node keep a device file open."""
        with open(self.root / path.lstrip("/")) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            self._list_open_file(pid, name, path)
            try:
                yield
            finally:
                shutil.rmtree(self.root / f"proc/{pid}")

    def start_persistenced(self) -> None:
        """Start nvidia-persistenced, which holds open the GPUs whose `persistence` is `daemon`."""
        self.put(f"{DRIVER_ROOT}/run/nvidia-persistenced/socket", "")
        self.put(f"proc/{PERSISTENCED_PID}/comm", f"{persistence.DAEMON}\n")
        with self.hardware.edit() as state:
            state.persistenced_gpus = [a for a, gpu in state.gpus.items() if gpu.driver == "nvidia"]
        show_persistenced(self.hardware)

    def _list_open_file(self, pid: int, name: str, path: str) -> None:
        folder = self.put(f"proc/{pid}/comm", f"{name[:15]}\n").parent / "fd"
        folder.mkdir(exist_ok=True)
        (folder / str(len(os.listdir(folder)) + 3)).symlink_to(self.root / path.lstrip("/"))

    def _plug_in(self, gpu: SimGpu, group: int | None) -> None:
        functions = [(gpu.address, GPU_CLASS, gpu.board.device_id)]
        if gpu.audio:
            functions.append((f"{gpu.address[:-1]}1", AUDIO_CLASS, 0x22BA))
        for address, pci_class, device_id in functions:
            self.kernel.add_function(
                address,
                pci_class=pci_class,
                device_id=device_id,
                group=group,
                numa_node=gpu.numa_node,
            )
            if is_vfio_driver(gpu.driver):
                self.rebind(address, gpu.driver)
            elif pci_class == AUDIO_CLASS:
                self.rebind(address, "snd_hda_intel")
