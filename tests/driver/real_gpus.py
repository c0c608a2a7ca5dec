"""A node whose driver is the rig's. Its sysfs, API server and kubelet are the simulator's."""

import fcntl
import os
import shutil
import signal
import struct
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from plugin.sim.sandbox import Sandbox
from tests.rigs.driver import machine
from tests.rigs.driver.host import real_driver_host
from tests.support.gpus import Gpus, Open, Settings
from tests.support.nvml_contract import nvidia_smi
from tests.support.waiting import wait_for

_SOCKETS = "/run/nvidia-persistenced"


@contextmanager
def real_gpus(count: int) -> Iterator["RealGpus"]:
    with real_driver_host(count) as node:
        environment = node.environment | {"RESCAN_INTERVAL": "0.1"}
        del environment["PYTHONPATH"]  # It would put the simulator in the place of the library.
        with closing(Sandbox(node.root, environment)) as sandbox:
            sandbox.patience = 120
            gpus = RealGpus(node, sandbox)
            try:
                yield gpus
            finally:
                sandbox.stop(signal.SIGKILL)
                gpus.stop_persistenced()
                print(sandbox.log if sandbox.log_file.exists() else "")


class RealGpus(Gpus):
    _persistenced: int | None = None

    def opens(self):
        """A program opens a GPU's node many times, but only as NVML starts without blocking."""
        return [
            Open(entry.pid, entry.program, self.addresses[int(entry.subject.removeprefix("gpu"))])
            for entry in machine.log()
            if (entry.action, entry.detail) == ("open", "nonblocking")
        ]

    def is_open(self, address):
        with open(self._folder(address) / "holders") as holders:
            probe = struct.pack("hh4xqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
            return fcntl.fcntl(holders, fcntl.F_OFD_GETLK, probe)[0] != fcntl.F_UNLCK

    def listeners(self, address):
        wanted = "listen", self._folder(address).name
        return sum((entry.action, entry.subject) == wanted for entry in machine.log())

    def settings(self, address):
        number, names = self.addresses.index(address), ("time-slice", "compute-mode", "mig-mode")
        values = (int(machine.get(number, name)) for name in names)
        return Settings(*values, len(list(self._folder(address).glob("gi*-ci*"))))

    def persistence(self, address):
        number = self.addresses.index(address)
        descriptors = Path(f"/proc/{self._persistenced}/fd").iterdir()
        forms = {
            "daemon": f"/dev/nvidia{number}" in map(os.path.realpath, descriptors),
            "kernel": machine.get(number, "persistence") == "1",
        }
        return " and ".join(form for form, is_on in forms.items() if is_on) or "off"

    def keep_initialised(self, forms):
        """As in a driver container, its socket is in that root's /run, and not in the daemon's."""
        folder = self.node.driver_root / _SOCKETS.lstrip("/")
        folder.mkdir(parents=True)
        script = [f"mount -n --mkdir --bind {folder} {_SOCKETS}", "nvidia-persistenced"]
        script += [f"nvidia-smi -i {a} -pm 0" for a, form in forms.items() if form != "daemon"]
        subprocess.run(["unshare", "--mount", "sh", "-ec", "\n".join(script)], check=True)
        os.rmdir(_SOCKETS)
        self._persistenced = pid = int((folder / "nvidia-persistenced.pid").read_text())
        (self.node.root / f"proc/{pid}").symlink_to(f"/proc/{pid}")
        for address in (address for address, form in forms.items() if form == "kernel"):
            nvidia_smi("-i", address, "-pm", "1")
        assert {address: self.persistence(address) for address in forms} == forms

    def stop_persistenced(self):
        if pid := self._persistenced:
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "nvidia-persistenced to end")
        with suppress(FileNotFoundError):
            shutil.rmtree(_SOCKETS)

    def hang(self, address, hangs=True):
        machine.put(self.addresses.index(address), "hang", "" if hangs else None)

    def hide(self, address, hidden=True):
        machine.put(self.addresses.index(address), "lost", "" if hidden else None)

    def slow_down(self, seconds):
        for number in range(len(self.addresses)):
            machine.put(number, "start-ms", int(seconds * 1000))

    def send_xid(self, address, xid):
        machine.send_xid(self.addresses.index(address), xid)

    def forbid_namespaces(self):
        self.sandbox.command = ("setpriv", "--bounding-set=-sys_admin", *self.sandbox.command)

    def _folder(self, address):
        return machine.STATE / f"gpu{self.addresses.index(address)}"
