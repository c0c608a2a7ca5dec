"""Gives a worker a mount namespace with only its own GPU, and nvidia-persistenced's socket."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from plugin.host.nvml import libc

_NVIDIA_MAJOR, _CONTROL_MINOR = 195, 255
_MEMORY_MAJOR = 1
_MEMORY_NODES = {"null": 3, "zero": 5, "random": 8, "urandom": 9}
_PERSISTENCED = "/var/run/nvidia-persistenced"  # NVML looks for the socket nowhere else.


def minor_number(gpus: str, address: str) -> int | None:
    """Read the GPU's minor from /proc, which opens no GPU. None if the driver does not list it."""
    try:
        with open(f"{gpus}/{address}/information", "rb") as file:
            return int(file.read().partition(b"Device Minor:")[2].split()[0])
    except (FileNotFoundError, IndexError):
        return None


def confine(minor: int) -> None:
    """Leave this process and its children a /dev with only one GPU. Raises OSError.

    That /dev is read-only, because as root NVML makes any GPU's node that it does not find.
    """
    libc.unshare_mounts()
    # Our mounts stay in here, and the host's unmounts still arrive, so we pin no volume or driver.
    libc.mount("", "/", flags=libc.MS_REC | libc.MS_SLAVE)
    libc.mount("tmpfs", "/dev", "tmpfs")
    nodes = {name: os.makedev(_MEMORY_MAJOR, number) for name, number in _MEMORY_NODES.items()}
    nodes["nvidiactl"] = os.makedev(_NVIDIA_MAJOR, _CONTROL_MINOR)
    nodes[f"nvidia{minor}"] = os.makedev(_NVIDIA_MAJOR, minor)
    for name, number in nodes.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, number)
        os.chmod(f"/dev/{name}", 0o666)
    for folder in ("/dev/nvidia-caps", "/dev/char"):  # NVML adds what it needs for MIG to these.
        os.mkdir(folder)
        libc.mount(folder, folder, flags=libc.MS_BIND)
    libc.mount("", "/dev", flags=libc.MS_REMOUNT | libc.MS_BIND | libc.MS_RDONLY)


def reveal_persistenced(folder: str) -> None:
    """Once confined, let NVML reach the daemon whose socket is in `folder`. Raises OSError.

    Without it, NVML says that persistence mode is off, and cannot make the daemon close the GPU.
    """
    if os.path.isdir(folder):
        os.makedirs(_PERSISTENCED, exist_ok=True)
        if not os.path.samefile(folder, _PERSISTENCED):
            libc.mount(folder, _PERSISTENCED, flags=libc.MS_BIND)


@contextmanager
def persistenced_hidden() -> Iterator[None]:
    """Once confined, have NVML use the kernel's flag for persistence mode. Raises OSError."""
    if not os.path.isdir(_PERSISTENCED):
        yield
        return
    libc.mount("tmpfs", _PERSISTENCED, "tmpfs")
    try:
        yield
    finally:
        libc.unmount(_PERSISTENCED)
