"""Reads the host's /proc: its boot id, MIG capabilities, running pods, and who has a file open."""

import ctypes
import os
import re
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from cdi.root import Root
from plugin.model.errors import PluginError, Unavailable

INVISIBLE = (
    "the host's processes are not visible, so we cannot tell who uses it; run privileged, with "
    "hostPID or with the host's / at --host-root"
)

_MIG_FOLDER = "driver/nvidia/capabilities/gpu{}/mig"
_PF_KTHREAD = 0x200000
_AT_FDCWD = -100
_AT_STATX_DONT_SYNC = 0x4000
_STATX_TYPE_AND_INODE = 0x101
_libc = ctypes.CDLL(None, use_errno=True)

FileId = tuple[int, ...]


def file_id(path: str) -> FileId | None:
    """Identify a file: a device by its numbers, which are the same in every container.

    Any other file is identified by its inode. A plain stat() would hang on a dead NFS server.
    """
    answer = ctypes.create_string_buffer(256)
    if _libc.statx(
        _AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_TYPE_AND_INODE, answer
    ):
        return None
    # Of struct statx: stx_mode, stx_ino, the two stx_rdev numbers and the two stx_dev numbers.
    mode, inode, *numbers = struct.unpack_from("=28xH2xQ88x4I", answer)
    device, file_system = numbers[:2], numbers[2:]
    return tuple(device) if stat.S_ISCHR(mode) else (*file_system, inode)


class Holder(Struct, frozen=True):
    """A process that has a device file open."""

    pid: int
    name: str
    path: str

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name}) has {self.path} open"


class Proc:
    """Answers questions about the host's processes and the driver from procfs."""

    def __init__(self, host: Root) -> None:
        # Under the host's root it is the host's own procfs, whatever our PID namespace.
        self._root = Path(host.in_view("/proc") if host.exists("/proc/sys") else "/proc")

    @property
    def path(self) -> str:
        return str(self._root)

    def boot_id(self) -> str:
        return (self._root / "sys/kernel/random/boot_id").read_text().strip()

    def mig_layout(self, minor: int) -> frozenset[tuple[str, int]]:
        """Return a value that changes when MIG instances come or go, without opening the GPU."""
        folder = f"{self._root}/{_MIG_FOLDER.format(minor)}"
        found = set()
        with suppress(OSError):
            for gi in os.listdir(folder):
                for entry in os.scandir(f"{folder}/{gi}"):
                    found.add((entry.path, entry.stat().st_ctime_ns))
        return frozenset(found)

    def mig_capabilities(self, minor: int, gi: int, ci: int) -> list[tuple[int, int]]:
        """The numbers of the two devices that grant access to an instance."""
        try:
            major = _field(self._root / "devices", r"(\d{1,9}) nvidia-caps")
            files = (self._root / file for file in self.mig_capability_files(minor, gi, ci))
            return [(major, _field(file, r"DeviceFileMinor: (\d{1,9})")) for file in files]
        except OSError as error:
            raise Unavailable(f"cannot read {error.filename}: {error.strerror}") from error

    @staticmethod
    def mig_capability_files(minor: int, gi: int, ci: int) -> tuple[str, str]:
        """The files, below /proc, that describe those devices."""
        folder = f"{_MIG_FOLDER.format(minor)}/gi{gi}"
        return f"{folder}/access", f"{folder}/ci{ci}/access"

    def sees_host(self) -> bool:
        """Whether this is the host's PID namespace, where PID 2 is a kernel thread."""
        try:
            flags = int((self._root / "2/stat").read_bytes().rpartition(b")")[2].split()[6])
        except (OSError, IndexError, ValueError):
            return False
        return bool(flags & _PF_KTHREAD)

    def running_pods(self) -> set[str] | None:
        """The UIDs of the pods that have a process, by their cgroups; None if we cannot tell."""
        if not self.sees_host():
            return None
        uids: set[str] = set()
        for pid in filter(str.isdecimal, os.listdir(self._root)):
            try:
                cgroups = (self._root / pid / "cgroup").read_text(errors="replace")
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                return None
            uids.update(re.findall(r"pod([0-9a-f-]{36})", cgroups.replace("_", "-")))
        return uids

    def holders(self, files: Collection[FileId]) -> list[Holder]:
        """List the processes that have any of the files open. Raises if some may be hidden."""
        if not self.sees_host():
            raise PluginError(INVISIBLE)
        pids = sorted(int(name) for name in os.listdir(self._root) if name.isdecimal())
        try:
            return list(
                dict.fromkeys(holder for pid in pids for holder in self._open_by(pid, files))
            )
        except PermissionError as error:
            raise PluginError(INVISIBLE) from error

    def _open_by(self, pid: int, files: Collection[FileId]) -> Iterator[Holder]:
        folder = f"{self._root}/{pid}"
        try:
            descriptors = os.listdir(f"{folder}/fd")
            if descriptors:  # Following the links takes more rights than listing them.
                _require_rights(f"{folder}/fd/{descriptors[0]}")
        except (FileNotFoundError, ProcessLookupError):
            return
        for descriptor in descriptors:
            link = f"{folder}/fd/{descriptor}"
            if file_id(link) in files:
                with suppress(OSError):  # Closed meanwhile.
                    name = Path(folder, "comm").read_text(errors="replace").strip()
                    yield Holder(pid, name, os.readlink(os.fsencode(link)).decode(errors="replace"))


def _field(file: Path, line: str) -> int:
    text = file.read_text(errors="replace")
    if (match := re.search(rf"^ *{line}$", text, re.MULTILINE)) is None:
        raise PluginError("the driver has no nvidia-caps devices, which MIG needs; upgrade it")
    return int(match[1])


def _require_rights(link: str) -> None:
    """Raise PermissionError if we may not follow the link. Other errors do not matter here."""
    try:
        os.readlink(link)
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
