"""Simulates the kernel's PCI driver core and VFIO, in a folder laid out like sysfs and /dev."""

import errno
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from plugin.model.gpu import NVIDIA_VENDOR, is_vfio_driver
from plugin.sim.hardware import Hardware, minor_of
from plugin.sim.mig import HOPPER, show_in_proc
from plugin.sim.opens import is_held

GPU_CLASS, AUDIO_CLASS, BRIDGE_CLASS = 0x030200, 0x040300, 0x060400
_NATIVE_DRIVERS = {GPU_CLASS: "nvidia", AUDIO_CLASS: "snd_hda_intel", BRIDGE_CLASS: "pcieport"}
_UNSET = "(null)"
FELL_OFF_THE_BUS = 79


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _config_space(vendor: int) -> bytes:
    return vendor.to_bytes(2, "little").ljust(256, b"\0")


def _lowest_free(prefix: str, taken: Iterable[Path]) -> str:
    names = {path.name for path in taken}
    return next(name for n in itertools.count() if (name := f"{prefix}{n}") not in names)


class Kernel:
    """Binds, unbinds and resets simulated PCI functions, with a real kernel's errors and hangs."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.sys = hardware.root / "sys"
        self.dev = hardware.root / "dev"
        self._drivers = self.sys / "bus/pci/drivers"
        self._listed = hardware.root / "proc/driver/nvidia/gpus"

    def device(self, address: str) -> Path:
        return self.sys / "bus/pci/devices" / address

    def driver_of(self, address: str) -> str | None:
        link = self.device(address) / "driver"
        return link.readlink().name if link.is_symlink() else None

    def group_of(self, address: str) -> str | None:
        link = self.device(address) / "iommu_group"
        return link.readlink().name if link.is_symlink() else None

    def override_of(self, address: str) -> str | None:
        text = (self.device(address) / "driver_override").read_text().strip()
        return None if text == _UNSET else text

    def add_function(
        self,
        address: str,
        *,
        pci_class: int,
        device_id: int,
        group: int | None,
        numa_node: int = 0,
        vendor: int = NVIDIA_VENDOR,
    ) -> None:
        home = self.sys / f"devices/pci{address[:4]}:{0x80 if numa_node > 0 else 0:02x}" / address
        home.mkdir(parents=True)
        kind = f"bc{pci_class >> 16:02X}sc{pci_class >> 8 & 0xFF:02X}i00"
        files = {
            "vendor": f"{vendor:#06x}",
            "device": f"{device_id:#06x}",
            "class": f"{pci_class:#08x}",
            "revision": "0xa1",
            "subsystem_vendor": f"{vendor:#06x}",
            "subsystem_device": "0x16c1",
            "numa_node": numa_node,
            "driver_override": _UNSET,
            "modalias": f"pci:v{vendor:08X}d{device_id:08X}sv{vendor:08X}sd000016C1{kind}",
            # An H100's three 64-bit BARs: 16 MiB, 128 GiB and 32 MiB.
            "resource": "\n".join(
                f"{1 << 44:#018x} {(1 << 44) + size - 1:#018x} {0x14220C:#018x}"
                for size in (1 << 24, 1 << 37, 1 << 25)
            ),
        }
        for name, value in files.items():
            (home / name).write_text(f"{value}\n")
        (home / "config").write_bytes(_config_space(vendor))
        if group is not None:
            members = self.sys / f"kernel/iommu_groups/{group}/devices"
            members.mkdir(parents=True, exist_ok=True)
            _link(members / address, home)
            _link(home / "iommu_group", members.parent)
        _link(self.device(address), home)

    def load_module(self, module: str) -> None:
        name = module.replace("-", "_")
        folder = self._drivers / ("vfio-pci" if name == "vfio_pci" else name)
        for path in (folder, self.sys / "module" / name):
            path.mkdir(parents=True, exist_ok=True)
        (folder / "bind").touch()
        (folder / "unbind").touch()
        if is_vfio_driver(name):
            (self.sys / "class/vfio-dev").mkdir(parents=True, exist_ok=True)
            self._make_node("vfio/vfio")

    def unload_nvidia(self) -> None:
        for link in self._drivers.glob("nvidia/*:*"):
            self.unbind("nvidia", link.name)
        with self._hardware.edit() as state:
            for gpu in state.gpus.values():  # From Hopper on, only the module knows the mode.
                if gpu.board.architecture >= HOPPER:
                    gpu.mig_enabled = False
        for folder in (self._drivers / "nvidia", self.sys / "module/nvidia"):
            shutil.rmtree(folder, ignore_errors=True)

    def is_viable(self, address: str) -> bool:
        members = self.device(address).glob("iommu_group/devices/*")
        drivers = {self.driver_of(member.name) for member in members}
        return all(d in (None, "pcieport", "pci-stub") or is_vfio_driver(d) for d in drivers)

    def inject(self, fault: str, *addresses: str) -> None:
        """Set which functions have `block_probe`, `block_remove` or `fail_probe` on nvidia."""
        with self._hardware.edit() as state:
            state.kernel_faults[fault] = list(addresses)

    @property
    def blocked(self) -> int:
        """How many binds and unbinds hang right now."""
        return len(list(self._hardware.root.glob("sim/*.blocked")))

    def write(self, path: Path, text: str) -> None:
        """A write to one of sysfs's files. It waits for any other on the same function."""
        if not path.exists():
            raise _fail(errno.ENOENT)
        self._hardware.log("writes", f"{path.parent.name}/{path.name} {text.strip()}")
        if path.name == "driver_override":
            self.set_override(path.parent.name, text.strip() or None)
            return
        driver = path.parent.name
        address = text.strip()
        with self._hardware.lock(address):
            if path.name == "bind":
                self.bind(driver, address)
            else:
                self.unbind(driver, address)

    def set_override(self, address: str, driver: str | None) -> None:
        (self.device(address) / "driver_override").write_text(f"{driver or _UNSET}\n")

    def bind(self, driver: str, address: str) -> None:
        device = self.device(address)
        if not (self._drivers / driver).is_dir():
            raise _fail(errno.ENOENT)
        if not device.exists() or driver != (self.override_of(address) or self._native(address)):
            raise _fail(errno.ENODEV)
        if self.driver_of(address):
            raise _fail(errno.EBUSY)
        if is_vfio_driver(driver) and self.group_of(address) is None:
            raise _fail(errno.EINVAL)
        _link(device / "driver", self._drivers / driver)
        if driver == "nvidia":
            self._hang_while(address, lambda: self._has_fault("block_probe", address))
            if self._has_fault("fail_probe", address):
                self._drop_link(address)
                raise _fail(errno.EIO)
        _link(self._drivers / driver / address, device)
        with self._hardware.lock("minors"):
            self._add_nodes(driver, address)
        if driver == "nvidia":
            show_in_proc(self._hardware, self._hardware.read().gpus[address])
        self._hardware.log("uevents", f"bind {address}")

    def unbind(self, driver: str, address: str) -> None:
        if self.driver_of(address) != driver:
            raise _fail(errno.ENODEV)
        self._drop_link(address)  # Before remove() runs, so it is gone during a hang.
        (self._drivers / driver / address).unlink()
        if driver == "nvidia":
            self._hang_while(address, lambda: self._in_use(address))
            with self._hardware.edit() as state:
                state.gpus[address].persistence = "off"
            self.initialise(address)
        with self._hardware.lock("minors"):
            self._remove_nodes(address)
        self._hardware.log("uevents", f"unbind {address}")

    def initialise(self, address: str) -> None:
        """Clear the GPU's volatile state, as a reset or an unbind from nvidia does."""
        with self._hardware.edit() as state:
            gpu = state.gpus[address]
            if gpu.mig_pending is not None:
                gpu.mig_enabled, gpu.mig_pending = gpu.mig_pending, None
            gpu.instances = []
            gpu.compute_mode = gpu.time_slice = gpu.recovery_action = 0
            gpu.faults = {name: f for name, f in gpu.faults.items() if f != "GPU_IS_LOST"}
            gpu.powered_at = time.time()
        (self.device(address) / "config").write_bytes(_config_space(NVIDIA_VENDOR))
        show_in_proc(self._hardware, gpu)

    def reset(self, address: str) -> None:
        """Like `nvidia-smi -r`, but it waits for the GPU to be closed where that would fail."""
        self._hang_while(address, lambda: self._in_use(address))
        self.initialise(address)

    def log_xid(self, address: str, xid: int, detail: str = "pid=1, name=job") -> None:
        """Report a fault as the driver does: in the kernel's log, and to NVML's listeners."""
        if xid == FELL_OFF_THE_BUS:
            with self._hardware.edit() as state:
                state.gpus[address].faults["*"] = "GPU_IS_LOST"
        self.log(f"NVRM: Xid (PCI:{address[:-2]}): {xid}, {detail}")
        self._hardware.log("xids", f"{address} {xid}")

    def log(self, message: str) -> None:
        with (self.dev / "kmsg").open("r+") as kmsg:
            kmsg.write(f"4,{len(kmsg.readlines())},0,-;{message}\n")

    def _drop_link(self, address: str) -> None:
        # sysfs never gives a new link an old one's inode number. Keeping this one does the same.
        retired = self._hardware.root / "sim/retired"
        retired.mkdir(exist_ok=True)
        (self.device(address) / "driver").rename(retired / uuid.uuid4().hex)

    def _has_fault(self, fault: str, address: str) -> bool:
        return address in self._hardware.read().kernel_faults.get(fault, [])

    def _in_use(self, address: str) -> bool:
        by_daemon = self._hardware.read().gpus[address].persistence == "daemon"
        if by_daemon or self._has_fault("block_remove", address):
            return True
        return is_held(f"{self.dev}/nvidia{minor_of(self.sys, address)}")

    def _hang_while(self, address: str, condition: Callable[[], bool]) -> None:
        marker = self._hardware.root / f"sim/{address}.blocked"
        while condition():
            marker.touch()
            time.sleep(0.02)
        marker.unlink(missing_ok=True)

    def _native(self, address: str) -> str | None:
        return _NATIVE_DRIVERS.get(int((self.device(address) / "class").read_text(), 16))

    def _add_nodes(self, driver: str, address: str) -> None:
        device, devices = self.device(address), self.device(address).parent
        if driver == "nvidia":
            name = _lowest_free("nvidia", devices.glob("*/misc/*"))
            self._make_node(name)
            (device / "misc" / name).mkdir(parents=True)
            (folder := self._listed / address).mkdir(parents=True, exist_ok=True)
            information = f"Bus Location: \t {address}\nDevice Minor: \t {name[6:]}\n"
            (folder / "information").write_text(information)
        elif is_vfio_driver(driver):
            name = _lowest_free("vfio", devices.glob("*/vfio-dev/*"))
            self._make_node(f"vfio/{self.group_of(address)}")
            (device / "vfio-dev" / name).mkdir(parents=True)
            if (self.dev / "iommu").exists():
                (device / "vfio-dev" / name / "dev").write_text(f"511:{name[4:]}\n")
                self._make_node(f"vfio/devices/{name}")

    def _remove_nodes(self, address: str) -> None:
        device = self.device(address)
        nodes = [entry.name for entry in device.glob("misc/*")]
        nodes += [f"vfio/devices/{entry.name}" for entry in device.glob("vfio-dev/*")]
        for folder in (device / "misc", device / "vfio-dev", self._listed / address):
            shutil.rmtree(folder, ignore_errors=True)
        if not any(device.glob("iommu_group/devices/*/vfio-dev")):
            nodes.append(f"vfio/{self.group_of(address)}")
        for node in nodes:
            (self.dev / node).unlink(missing_ok=True)

    def _make_node(self, name: str) -> None:
        make_node(self.dev / name)


def make_node(path: Path) -> None:
    """A stand-in for a device file.

    A container runtime needs a real one, so that is what it is if the folder's `null` is one.
    Major 60 is set aside for local use, and no driver answers to it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    dev = next(folder for folder in path.parents if folder.name == "dev")
    if path.exists() or not (dev / "null").is_char_device():
        path.touch()
        return
    taken = {os.minor(node.stat().st_rdev) for node in dev.rglob("*") if node.is_char_device()}
    minor = next(n for n in itertools.count() if n not in taken)
    os.mknod(path, 0o020666, os.makedev(60, minor))


def _link(link: Path, target: Path) -> None:
    """Relative, as in sysfs, so that the tree can be mounted anywhere."""
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
