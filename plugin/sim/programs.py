"""The programs through which the daemon changes a host, acting on the simulated one instead."""

import sys
from collections.abc import Callable
from pathlib import Path

from plugin.sim.hardware import Hardware, minor_of
from plugin.sim.kernel import Kernel

PERSISTENCED_PID = 900


def tee(path: str) -> None:
    try:
        Kernel(Hardware()).write(Path(path), sys.stdin.read())
    except OSError as error:
        sys.exit(f"tee: {path}: {error.strerror}")


def chroot(_root: str, program: str, *arguments: str) -> None:
    hardware = Hardware()
    hardware.log("programs", " ".join((program, *arguments)))
    match program, *arguments:
        case "modprobe", module:
            Kernel(hardware).load_module(module)
        case "nvidia-smi", "-i", address, "-pm", "0":
            _leave_persistenced(hardware, address)
        case "nvidia-smi", "-i", _, "-pm", "1":
            sys.exit("nvidia-persistenced does not know a GPU that was bound after it started")
        case _:
            sys.exit(f"chroot: failed to run command '{program}': No such file or directory")


def compute_policy(_i: str, address: str, flag: str) -> None:
    """The one part of nvidia-smi that has no counterpart in NVML."""
    hardware = Hardware()
    gpu = hardware.read().gpus[address]
    if not gpu.board.has_time_slices:
        sys.exit(f"Failed to access the timeslice policy of GPU {address}: Not Supported")
    if flag == "--list":
        print(
            f"|   0   Timeslice       {('Default', 'Short', 'Medium', 'Long')[gpu.time_slice]}  |"
        )
        return
    with hardware.edit() as state:
        state.gpus[address].time_slice = int(flag.removeprefix("--set-timeslice="))
    hardware.log("changes", f"{address} {flag}")


def _leave_persistenced(hardware: Hardware, address: str) -> None:
    node = f"nvidia{minor_of(hardware.root / 'sys', address)}"
    for link in hardware.root.glob(f"proc/{PERSISTENCED_PID}/fd/*"):
        if link.readlink().name == node:
            link.unlink()
    with hardware.edit() as state:
        state.gpus[address].persistence = "off"


PROGRAMS: dict[str, Callable[..., None]] = {
    "tee": tee,
    "chroot": chroot,
    "compute-policy": compute_policy,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](*sys.argv[2:])
