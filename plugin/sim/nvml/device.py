"""Simulates NVML's functions for the driver and for whole GPUs."""

import ctypes
from pathlib import Path
from typing import Literal

import pynvml

from plugin.model.gpu import NVSWITCH, parse_address
from plugin.sim import opens
from plugin.sim.hardware import Failure, Hardware, SimGpu, SimInstance, minor_of
from plugin.sim.mig import uuid_of
from plugin.sim.namespace import sees_persistenced
from plugin.sim.nvml.abi import (
    export,
    inject_fault,
    on_gpu,
    on_instance,
    put,
    put_handle,
    put_text,
    uint,
)
from plugin.sim.programs import show_persistenced


def _minor(address: str) -> int | None:
    return minor_of(Path(Hardware().read().sysfs), address)


def _peer(gpu: SimGpu, link: int) -> str:
    peers = [peer for peer, count in gpu.nvlinks.items() for _ in range(count)]
    if uint(link) >= len(peers):
        raise Failure("NOT_SUPPORTED")
    return peers[uint(link)]


def others_attached(address: str) -> bool:
    """Whether another process has the GPU open. Closes our own descriptors to find out."""
    node = f"{Hardware().read().dev}/nvidia{_minor(address)}"
    ours = dict(opens.started_at)
    opens.close_gpus()
    found = opens.is_held(node)
    opens.hold_open(node)
    opens.started_at.update(ours)
    return found


@export
def nvmlInitWithFlags(flags: int) -> None:
    hardware = Hardware()
    hardware.log("nvml", "init")
    if hardware.read().driver_version is None:
        raise Failure("DRIVER_NOT_LOADED")
    if not flags & pynvml.NVML_INIT_FLAG_NO_ATTACH:  # With it, no GPU is opened then or later.
        opens.open_gpus(hardware, "python")


@export
def nvmlShutdown() -> None:
    opens.close_gpus()


@export
def nvmlSystemGetDriverVersion(out: int) -> None:
    put_text(out, Hardware().read().driver_version or "")


@export
def nvmlSystemGetCudaDriverVersion(out: int) -> None:
    put(out, 12080)


@export
def nvmlDeviceGetHandleByPciBusId_v2(bus_id: int, out: int) -> None:
    address = parse_address(ctypes.string_at(bus_id).decode())
    if address is None or address not in opens.started_at or _minor(address) is None:
        raise Failure("NOT_FOUND")
    inject_fault(address, "nvmlDeviceGetHandleByPciBusId_v2")
    put_handle(out, address)


@on_instance
def nvmlDeviceGetUUID(gpu: SimGpu, instance: SimInstance | None, out: int) -> None:
    put_text(out, uuid_of(gpu, instance) if instance else gpu.uuid)


@on_gpu
def nvmlDeviceGetName(gpu: SimGpu, out: int) -> None:
    put_text(out, gpu.board.product)


@on_gpu
def nvmlDeviceGetMinorNumber(gpu: SimGpu, out: int) -> None:
    if (minor := _minor(gpu.address)) is None:
        raise Failure("GPU_IS_LOST")
    put(out, minor)


@on_gpu
def nvmlDeviceGetBrand(gpu: SimGpu, out: int) -> None:
    put(out, gpu.board.brand)


@on_gpu
def nvmlDeviceGetArchitecture(gpu: SimGpu, out: int) -> None:
    put(out, gpu.board.architecture)


@on_gpu
def nvmlDeviceGetCudaComputeCapability(gpu: SimGpu, major: int, minor: int) -> None:
    put(major, gpu.board.compute_capability[0])
    put(minor, gpu.board.compute_capability[1])


@on_gpu
def nvmlDeviceGetMemoryInfo(gpu: SimGpu, out: int) -> None:
    memory = pynvml.c_nvmlMemory_t.from_address(out)
    memory.total = memory.free = gpu.board.memory_mib << 20


@on_gpu
def nvmlDeviceGetAddressingMode(_gpu: SimGpu, out: int) -> None:
    pynvml.c_nvmlDeviceAddressingMode_t.from_address(out).value = 1


@on_gpu
def nvmlDeviceGetNvLinkState(gpu: SimGpu, link: int, out: int) -> None:
    put(out, bool(_peer(gpu, link)))


@on_gpu
def nvmlDeviceGetNvLinkRemoteDeviceType(gpu: SimGpu, link: int, out: int) -> None:
    put(out, pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH if _peer(gpu, link) == NVSWITCH else 0)


@on_gpu
def nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu: SimGpu, link: int, out: int) -> None:
    pci = pynvml.nvmlPciInfo_t.from_address(out)
    pci.domain, pci.bus, pci.device = (int(part, 16) for part in _peer(gpu, link)[:-2].split(":"))


@on_gpu
def nvmlDeviceGetPersistenceMode(gpu: SimGpu, out: int) -> None:
    put(out, gpu.persistence == "kernel" or (gpu.persistence == "daemon" and sees_persistenced()))


@on_gpu
def nvmlDeviceSetPersistenceMode(gpu: SimGpu, mode: int) -> None:
    hardware = Hardware()
    wanted = bool(mode & 1)
    if gpu.persistence == "daemon" and not sees_persistenced():
        return
    with hardware.edit() as state:
        if wanted and sees_persistenced() and gpu.address not in state.persistenced_gpus:
            raise Failure("UNKNOWN")
        held_by: Literal["daemon", "kernel"] = "daemon" if sees_persistenced() else "kernel"
        state.gpus[gpu.address].persistence = held_by if wanted else "off"
    show_persistenced(hardware)


@on_gpu
def nvmlDeviceGetComputeMode(gpu: SimGpu, out: int) -> None:
    put(out, gpu.compute_mode)


@on_gpu
def nvmlDeviceSetComputeMode(gpu: SimGpu, mode: int) -> None:
    with Hardware().edit() as state:
        state.gpus[gpu.address].compute_mode = uint(mode)
    Hardware().log("changes", f"{gpu.address} compute mode {uint(mode)}")
