"""The NVML calls by which a worker reads and changes a GPU's MIG mode and instances."""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pynvml

Handle = Any
Json = dict[str, Any]

_ROOM = 16  # More placements, or instances of one profile, than any GPU has.
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_FOUND,
)
_SPANNING = {1: (0, 7), 2: (1,), 3: (2,), 4: (3,), 6: (6,), 7: (4, 8), 8: (5,)}
"""NVML's numbers for the compute profiles of each size. To ask about all of them is slow."""
_CAPACITY = {
    "multiprocessors": "multiprocessorCount",
    "copyEngines": "copyEngineCount",
    "decoders": "decoderCount",
    "encoders": "encoderCount",
    "jpegEngines": "jpegCount",
    "ofaEngines": "ofaCount",
}


def describe_mig(gpu: Handle) -> Json:
    """Return the fields of `Mig`. Failures raise, as a guess could offer a divided GPU whole."""
    if (modes := _if_any(pynvml.nvmlDeviceGetMigMode, gpu)) is None:
        return {}
    enabled, pending = map(bool, modes)
    try:
        profiles = list(_profiles(gpu))
    except pynvml.NVMLError as error:
        if enabled or error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            raise
        profiles = []  # Placements are for privileged callers, and a whole GPU needs none.
    found = []
    if enabled:
        found = [each for profile in profiles for each in _instances(gpu, profile["id"])]
    # Each question about a MIG device is slow, so none is asked once every instance has its own.
    devices = dict(itertools.islice(_devices(gpu), len(found)))
    instances = [{"placement": place, "gi": gi, **devices.get(gi, {})} for _, gi, place in found]
    instances.sort(key=lambda instance: instance["placement"]["start"])
    return {"enabled": enabled, "pending": pending, "profiles": profiles, "instances": instances}


def mig_layout(gpu: Handle) -> Json:
    """As `describe_mig`, but with no profiles while MIG mode is off, which is quicker."""
    enabled, pending = map(bool, pynvml.nvmlDeviceGetMigMode(gpu))
    return describe_mig(gpu) if enabled else {"pending": pending}


def set_mig_mode(gpu: Handle, enabled: bool) -> str:
    """Set MIG mode. Return why it has not taken effect yet, or an empty string if it has."""
    if pynvml.nvmlDeviceGetMigMode(gpu) != [enabled, enabled]:
        status = pynvml.nvmlDeviceSetMigMode(gpu, int(enabled))
        if pynvml.nvmlDeviceGetMigMode(gpu)[0] != enabled:
            return str(pynvml.NVMLError(status or pynvml.NVML_ERROR_RESET_REQUIRED))
    return ""


def create_partition(gpu: Handle, placement: Json) -> int:
    """Create the GPU instance and its compute instance, where missing. Return the former's id."""
    instance = _instance_at(gpu, placement)
    is_empty = instance is None or not _compute_instances(instance)
    if instance is None:
        place = pynvml.c_nvmlGpuInstancePlacement_t(placement["start"], placement["size"])
        instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
            gpu, placement["profile"], ctypes.byref(place)
        )
    if is_empty:
        slices = next(p.sliceCount for p in _profile_infos(gpu) if p.id == placement["profile"])
        fitting = _compute_profiles(instance, _SPANNING.get(slices, ()))
        if not fitting:
            fitting = _compute_profiles(instance)
        whole = max(fitting, key=lambda p: (p.sliceCount, p.multiprocessorCount))
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, whole.id)
    return int(pynvml.nvmlGpuInstanceGetInfo(instance).id)


def destroy_partition(gpu: Handle, placement: Json, gi: int | None) -> None:
    """Destroy the instance at the placement, unless its id shows that it is someone else's."""
    instance = _instance_at(gpu, placement)
    if instance is not None and gi in (None, pynvml.nvmlGpuInstanceGetInfo(instance).id):
        for compute_instance in _compute_instances(instance):
            pynvml.nvmlComputeInstanceDestroy(compute_instance)
        pynvml.nvmlGpuInstanceDestroy(instance)


def _instance_at(gpu: Handle, placement: Json) -> Handle | None:
    found = _instances(gpu, placement["profile"])
    return next((handle for handle, _, place in found if place == placement), None)


def _compute_profiles(
    instance: Handle, numbers: Iterable[int] = range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
) -> list[Any]:
    query = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    return [info for number in numbers if (info := _if_any(query, instance, number, shared))]


def _compute_instances(instance: Handle) -> list[Handle]:
    query = pynvml.nvmlGpuInstanceGetComputeInstances
    kind = pynvml.c_nvmlComputeInstance_t
    return [h for p in _compute_profiles(instance) for h in _listed(query, instance, p.id, kind)]


def _if_any(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def _listed(query: Callable[..., Any], owner: Handle, profile: int, kind: Any) -> list[Any]:
    items = (kind * _ROOM)()
    count = ctypes.c_uint(_ROOM)
    if _if_any(query, owner, profile, items, ctypes.byref(count)) is None:
        return []
    return list(items[: count.value])


def _profile_infos(gpu: Handle) -> Iterator[Any]:
    for number in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        if info := _if_any(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, number):
            yield info


def _profiles(gpu: Handle) -> Iterator[Json]:
    query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    kind = pynvml.c_nvmlGpuInstancePlacement_t
    for info in _profile_infos(gpu):
        if places := _listed(query, gpu, info.id, kind):
            capacity = {name: getattr(info, field) for name, field in _CAPACITY.items()}
            yield {
                "id": info.id,
                "name": info.name.removeprefix("MIG "),
                "size": places[0].size,
                "starts": sorted(place.start for place in places),
                "capacity": {"memory": info.memorySizeMB << 20, **capacity},
            }


def _instances(gpu: Handle, profile: int) -> Iterator[tuple[Handle, int, Json]]:
    for handle in _listed(
        pynvml.nvmlDeviceGetGpuInstances, gpu, profile, pynvml.c_nvmlGpuInstance_t
    ):
        info = pynvml.nvmlGpuInstanceGetInfo(handle)
        place = info.placement
        yield handle, info.id, {"profile": profile, "start": place.start, "size": place.size}


def _devices(gpu: Handle) -> Iterator[tuple[int, Json]]:
    """Yield each MIG device that spans its whole GPU instance, with the id of that instance."""
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if (device := _if_any(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index)) is None:
            continue
        shape = pynvml.nvmlDeviceGetAttributes(device)
        if shape.computeInstanceSliceCount == shape.gpuInstanceSliceCount:
            ci = pynvml.nvmlDeviceGetComputeInstanceId(device)
            uuid = pynvml.nvmlDeviceGetUUID(device)
            gi = pynvml.nvmlDeviceGetGpuInstanceId(device)
            yield gi, {"ci": ci, "uuid": uuid, "index": index}
