"""Simulates the programs by which the daemon changes a host: tee, chroot and nvidia-smi."""

import sys
from collections.abc import Callable
from pathlib import Path

from plugin.sim.hardware import Hardware, minor_of
from plugin.sim.kernel import Kernel, make_node
from plugin.sim.opens import open_gpus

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
        case "nvidia-modprobe", *flags if hardware.read().has_modprobe:
            _nvidia_modprobe(hardware, flags)
        case _:
            sys.exit(f"chroot: failed to run command '{program}': No such file or directory")


def compute_policy(_i: str, address: str, flag: str) -> None:
    """Simulate `nvidia-smi compute-policy`, which has no counterpart in NVML."""
    hardware = Hardware()
    open_gpus(hardware, "nvidia-smi")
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


def show_persistenced(hardware: Hardware) -> None:
    """Make /proc list the GPUs that nvidia-persistenced has open."""
    folder = hardware.root / f"proc/{PERSISTENCED_PID}/fd"
    state = hardware.read()
    for position, (address, gpu) in enumerate(state.gpus.items()):
        (link := folder / str(3 + position)).unlink(missing_ok=True)
        if gpu.persistence == "daemon":
            folder.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"{state.dev}/nvidia{minor_of(Path(state.sysfs), address)}")


def _nvidia_modprobe(hardware: Hardware, flags: list[str]) -> None:
    match flags:
        case ["-u", "-c=0"]:
            names = ["nvidia-uvm", "nvidia-uvm-tools"]
        case ["-c=255"]:
            names = ["nvidiactl"]
        case ["-f", file]:
            minor = (hardware.root / file.lstrip("/")).read_text().split()[1]
            names = [f"nvidia-caps/nvidia-cap{minor}"]
        case _:
            names = [f"nvidia{flags[0].removeprefix('-c=')}"]
    for name in names:
        make_node(hardware.root / "dev" / name)


PROGRAMS: dict[str, Callable[..., None]] = {
    "tee": tee,
    "chroot": chroot,
    "compute-policy": compute_policy,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](*sys.argv[2:])
