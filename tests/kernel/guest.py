"""The machine that tests/rigs/kernel boots. Its kernel is real, and its NVML is the simulator's."""

import os
import shutil
import socket
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plugin.sim.hardware import ROOT_VARIABLE, SimGpu
from plugin.sim.node import SimNode
from tests.kernel import vfio
from tests.support.machine import Machine
from tests.support.waiting import wait_for

GPUS_VARIABLE = "VFIO_VM_GPUS"

_PARAMETERS = Path("/sys/module/nvidia/parameters")
_NETLINK_KOBJECT_UEVENT, _FROM_THE_KERNEL = 15, 1


def modprobe(*arguments: str) -> None:
    subprocess.run(["/sbin/modprobe", *arguments], check=True)


class Guest(Machine):
    sys, dev = Path("/sys"), Path("/dev")
    sends_uevents = True

    def __init__(self, folder: Path) -> None:
        self.gpus = os.environ[GPUS_VARIABLE].split()  # Set nowhere but in the guest.
        self._folder = folder
        self._uevents = _listen_to_kernel()

        # Of this node only the driver is used. Its NVML looks at, and opens, the real devices.
        node = SimNode.build(folder, [SimGpu(address=address) for address in self.gpus])
        with node.hardware.edit() as state:
            state.sysfs, state.dev = str(self.sys), str(self.dev)
        self._hardware = node.hardware
        self.environment = {
            ROOT_VARIABLE: str(folder),
            "PYTHONPATH": node.environment["PYTHONPATH"],
            "HOST_ROOT": "/",
            "NVIDIA_DRIVER_ROOT": str(node.driver_root),
        }

    def reset(self) -> None:
        """Become the machine that the contract expects, whatever the last test left."""
        modprobe("nvidia")
        for fault in ("block_remove", "block_probe", "fail_probe"):
            self.inject(fault)
        wait_for(lambda: not self.blocked, "the last test's hangs to end")
        for gpu in self.gpus:  # All go first, so that the minors are given out in order.
            self.rebind(gpu, None)
        for gpu in self.gpus[:3]:
            self.rebind(gpu, "nvidia")
        self.rebind(self.gpus[3], "vfio-pci")
        self.rebind(self.audio, "snd_hda_intel")
        self._uevents.close()  # Its queue may have overflowed, if no test has read it.
        self._uevents = _listen_to_kernel()

    def rebind(self, address, driver):
        if self.driver(address):
            (self.device(address) / "driver/unbind").write_text(address)
        if driver == "vfio-pci" and not self.has_vfio():
            modprobe(driver)
        self.set_override(address, driver if driver == "vfio-pci" else None)
        if driver:
            (self.sys / "bus/pci/drivers" / driver / "bind").write_text(address)

    def set_override(self, address, driver):
        (self.device(address) / "driver_override").write_text(f"{driver or ''}\n")

    def unload_vfio(self):
        modprobe("--remove", "vfio-pci")

    def new_events(self):
        events = []
        with suppress(BlockingIOError):
            while message := self._uevents.recv(8192, socket.MSG_DONTWAIT):
                action, _, path = message.partition(b"\0")[0].decode().partition("@")
                if action in ("bind", "unbind"):
                    events.append(f"{action} {Path(path).name}")
        return events

    def inject(self, fault, *addresses):
        (_PARAMETERS / fault).write_text(" ".join(addresses) + "\n")

    @property
    def blocked(self):
        return int((_PARAMETERS / "blocked").read_text())

    def is_viable(self, address):
        return vfio.is_viable(self.group_node(address))

    @contextmanager
    def alias(self, node) -> Iterator[str]:
        alias = Path("/run/alias")
        os.mknod(alias, stat.S_IFCHR | 0o600, os.stat(node).st_rdev)
        try:
            yield str(alias)
        finally:
            alias.unlink()

    @contextmanager
    def holding(self, node, name) -> Iterator[str]:
        program = self._folder / name  # A process is named after the link that started it.
        program.symlink_to(shutil.which("sleep"))
        with vfio.opened(node) as descriptor:
            process = subprocess.Popen([program, "infinity"], stdin=descriptor)
        try:
            yield f"process {process.pid} ({name}) has {node} open"
        finally:
            process.kill()
            process.wait()
            program.unlink()

    def running_vm(self, address):
        return vfio.device_by_group(self.group_node(address), address)

    @contextmanager
    def nvml_hanging(self, address: str) -> Iterator[Callable[[], bool]]:
        """Gives a function that says whether a call has opened the GPU since."""
        earlier = len(self._hardware.logged("nvml"))
        with self._hardware.edit() as state:
            state.gpus[address].faults = {"*": "hang"}
        try:
            yield lambda: f"open {address}" in self._hardware.logged("nvml")[earlier:]
        finally:
            with self._hardware.edit() as state:
                state.gpus[address].faults = {}


def _listen_to_kernel() -> socket.socket:
    listener = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT)
    listener.bind((0, _FROM_THE_KERNEL))
    return listener
