"""Simulates NVML's MIG functions."""

import ctypes

import pynvml

from plugin.sim.hardware import Failure, Hardware, SimGpu, SimInstance
from plugin.sim.mig import Mig, profile_of
from plugin.sim.nvml.abi import on_gpu, on_instance, put, put_handle, uint
from plugin.sim.nvml.device import others_attached

_HANDLE_BYTES = ctypes.sizeof(ctypes.c_void_p)
_COMPUTE_PROFILES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7}  # Slices by NVML's enum, which is also the id.


def _mig(gpu: SimGpu) -> Mig:
    return Mig(Hardware(), gpu.address)


@on_gpu
def nvmlDeviceGetMigMode(gpu: SimGpu, current: int, pending: int) -> None:
    if not gpu.board.profiles:
        raise Failure("NOT_SUPPORTED")
    put(current, gpu.mig_enabled)
    put(pending, gpu.mig_enabled if gpu.mig_pending is None else gpu.mig_pending)


@on_gpu
def nvmlDeviceSetMigMode(gpu: SimGpu, mode: int, activation: int) -> None:
    done = _mig(gpu).set_mode(bool(uint(mode)), others_attached=others_attached(gpu.address))
    put(activation, 0 if done else pynvml.NVML_ERROR_IN_USE)


@on_gpu
def nvmlDeviceGetGpuInstanceProfileInfoV(gpu: SimGpu, number: int, out: int) -> None:
    profile = next((p for p in gpu.board.profiles if p.number == uint(number)), None)
    if profile is None:
        raise Failure("NOT_SUPPORTED")
    info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t.from_address(out)
    info.id, info.name, info.sliceCount = profile.id, f"MIG {profile.name}", profile.slices
    info.instanceCount, info.memorySizeMB = profile.limit, profile.memory_mib
    info.multiprocessorCount = profile.multiprocessors
    info.copyEngineCount, info.decoderCount, info.jpegCount, info.ofaCount = profile.engines


@on_gpu
def nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    gpu: SimGpu, key: int, out: int, count: int
) -> None:
    profile = profile_of(gpu, uint(key))
    places = (pynvml.c_nvmlGpuInstancePlacement_t * len(profile.starts)).from_address(out)
    for place, start in zip(places, profile.starts, strict=True):
        place.start, place.size = start, profile.size
    put(count, len(places))


@on_gpu
def nvmlDeviceGetGpuInstances(gpu: SimGpu, key: int, out: int, count: int) -> None:
    if not gpu.mig_enabled:
        raise Failure("NOT_SUPPORTED")
    found = [i for i in gpu.instances if i.profile == profile_of(gpu, uint(key)).name]
    for position, instance in enumerate(found):
        put_handle(out + position * _HANDLE_BYTES, gpu.address, instance.gi)
    put(count, len(found))


@on_gpu
def nvmlDeviceCreateGpuInstanceWithPlacement(gpu: SimGpu, key: int, place: int, out: int) -> None:
    start = pynvml.c_nvmlGpuInstancePlacement_t.from_address(place).start
    put_handle(out, gpu.address, _mig(gpu).create_gpu_instance(uint(key), start))


@on_gpu
def nvmlDeviceGetMaxMigDeviceCount(gpu: SimGpu, out: int) -> None:
    put(out, 7 if gpu.board.profiles else 0)


@on_gpu
def nvmlDeviceGetMigDeviceHandleByIndex(gpu: SimGpu, index: int, out: int) -> None:
    devices = [instance for instance in gpu.instances if instance.compute_slices]
    if uint(index) >= len(devices):
        raise Failure("NOT_FOUND")
    put_handle(out, gpu.address, devices[uint(index)].gi)


@on_instance
def nvmlDeviceGetAttributes_v2(gpu: SimGpu, instance: SimInstance, out: int) -> None:
    shape = pynvml.c_nvmlDeviceAttributes.from_address(out)
    shape.gpuInstanceSliceCount = profile_of(gpu, instance.profile).slices
    shape.computeInstanceSliceCount = instance.compute_slices


@on_instance
def nvmlDeviceGetGpuInstanceId(_gpu: SimGpu, instance: SimInstance, out: int) -> None:
    put(out, instance.gi)


@on_instance
def nvmlDeviceGetComputeInstanceId(_gpu: SimGpu, _instance: SimInstance, out: int) -> None:
    put(out, 0)


@on_instance
def nvmlGpuInstanceGetInfo(gpu: SimGpu, instance: SimInstance, out: int) -> None:
    info = pynvml.c_nvmlGpuInstanceInfo_t.from_address(out)
    profile = profile_of(gpu, instance.profile)
    info.id, info.profileId = instance.gi, profile.id
    info.placement.start, info.placement.size = instance.start, profile.size


@on_instance
def nvmlGpuInstanceGetComputeInstanceProfileInfoV(
    gpu: SimGpu, instance: SimInstance, number: int, _engines: int, out: int
) -> None:
    slices = _COMPUTE_PROFILES.get(uint(number), 8)
    if slices > profile_of(gpu, instance.profile).slices:
        raise Failure("NOT_SUPPORTED")
    info = pynvml.c_nvmlComputeInstanceProfileInfo_v2_t.from_address(out)
    info.id, info.sliceCount, info.multiprocessorCount = uint(number), slices, 14 * slices


@on_instance
def nvmlGpuInstanceCreateComputeInstance(
    gpu: SimGpu, instance: SimInstance, key: int, out: int
) -> None:
    _mig(gpu).create_compute_instance(instance.gi, _COMPUTE_PROFILES[uint(key)])
    put_handle(out, gpu.address, instance.gi)


@on_instance
def nvmlGpuInstanceGetComputeInstances(
    gpu: SimGpu, instance: SimInstance, key: int, out: int, count: int
) -> None:
    found = instance.compute_slices == _COMPUTE_PROFILES[uint(key)]
    put(count, int(found))
    if found:
        put_handle(out, gpu.address, instance.gi)


@on_instance
def nvmlComputeInstanceDestroy(gpu: SimGpu, instance: SimInstance) -> None:
    _mig(gpu).destroy_compute_instance(instance.gi)


@on_instance
def nvmlGpuInstanceDestroy(gpu: SimGpu, instance: SimInstance) -> None:
    _mig(gpu).destroy_gpu_instance(instance.gi)
