"""Simulates how NVML and nvidia-smi open every GPU in view as they start, and wait for each."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from plugin.sim.hardware import Hardware, SimGpu, minor_of
from plugin.sim.namespace import sees_gpu

_descriptors: list[int] = []
started_at: dict[str, float | None] = {}
"""The GPUs that this process has open, and for each that it had to start, when that was."""


def open_gpus(hardware: Hardware, program: str) -> None:
    state = hardware.read()
    hold_open(f"{state.dev}/nvidiactl")
    ready_at = 0.0
    for address, gpu in state.gpus.items():
        minor = minor_of(Path(state.sysfs), address)
        if minor is None or not sees_gpu(minor):
            continue
        node = f"{state.dev}/nvidia{minor}"
        with hardware.lock("opens"):
            is_cold = gpu.persistence == "off" and not is_held(node)
            hold_open(node)
            if is_cold:
                ready_at = max(ready_at, _queue_start(hardware, gpu))
        started_at[address] = time.time() if is_cold else None
        hardware.log("nvml", f"open {address}")
        hardware.log("opens", f"{os.getpid()} {program} {address}")
    time.sleep(max(0, ready_at - time.time()))
    while any(hardware.read().gpus[address].faults.get("*") == "hang" for address in started_at):
        time.sleep(0.02)


def close_gpus() -> None:
    started_at.clear()
    while _descriptors:
        os.close(_descriptors.pop())


def hold_open(node: str) -> None:
    """Open a device file with a shared lock, by which the simulated kernel sees it in use."""
    with suppress(OSError):
        _descriptors.append(os.open(node, os.O_RDONLY))
        fcntl.flock(_descriptors[-1], fcntl.LOCK_SH)


def is_held(node: str) -> bool:
    with suppress(OSError), open(node) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _queue_start(hardware: Hardware, gpu: SimGpu) -> float:
    """When the GPU will be ready. GPUs start one at a time, whoever asks."""
    if not gpu.start_seconds:
        return 0
    earlier = [float(line) for line in hardware.logged("starts")[-1:]]
    end = max([time.time(), *earlier]) + gpu.start_seconds
    hardware.log("starts", str(end))
    return end
