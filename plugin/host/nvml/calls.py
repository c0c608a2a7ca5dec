"""The NVML queries and settings that a worker performs on a GPU. Results are plain JSON values."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from plugin.host.nvml import mig

Handle = Any

# Indexed by NVML's enums, and spelled as the Go driver publishes them.
_BRANDS = (
    *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC"),
    *("NvidiaVCS", "NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia"),
    *("GeForceRTX", "TitanRTX"),
)
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
_NOT_ON_THIS_GPU = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
_MAX_LINKS = pynvml.NVML_NVLINK_MAX_LINKS
_LINK_TO_SWITCH = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH


def describe(gpu: Handle) -> dict[str, Any]:
    """Return the fields of `Facts`. An optional query that fails leaves its field None."""
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(gpu),
        "minor": pynvml.nvmlDeviceGetMinorNumber(gpu),
        "mig": mig.describe_mig(gpu),
        "nvlinks": Counter(filter(None, (_link_peer(gpu, n) for n in range(_MAX_LINKS)))),
        "persistence": bool(_optional(pynvml.nvmlDeviceGetPersistenceMode, gpu)),
        **{field: _optional(query, gpu) for field, query in _QUERIES.items()},
    }


def modes(gpu: Handle) -> list[bool]:
    """Return persistence mode, MIG mode and pending MIG mode. Much quicker than `describe`."""
    _require_responsive(gpu)
    mig_modes: Any = _if_supported(pynvml.nvmlDeviceGetMigMode, gpu) or (False, False)
    return list(map(bool, (_optional(pynvml.nvmlDeviceGetPersistenceMode, gpu), *mig_modes)))


def set_persistence(gpu: Handle, enabled: bool) -> None:
    if bool(pynvml.nvmlDeviceGetPersistenceMode(gpu)) != enabled:
        pynvml.nvmlDeviceSetPersistenceMode(gpu, int(enabled))


def compute_mode(gpu: Handle, mode: int | None = None) -> int:
    """Return the compute mode, after setting it if `mode` is given."""
    if mode is not None:
        pynvml.nvmlDeviceSetComputeMode(gpu, mode)
    return int(pynvml.nvmlDeviceGetComputeMode(gpu))


def checkup(gpu: Handle) -> dict[str, Any]:
    """Return the fields of `Checkup`. Raises if a query that the GPU supports fails."""
    _require_responsive(gpu)
    recovery = _optional(_recovery_action, gpu) or 0
    # If the driver asks for a recovery, no other failing query may hide that.
    ask = _optional if recovery else _if_supported
    rows: Any = ask(pynvml.nvmlDeviceGetRemappedRows, gpu) or (0, 0, False, False)
    return {
        "recovery": recovery,
        "energy": ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu),
        "remap_pending": bool(rows[2]),
        "remap_failed": bool(rows[3]),
        "persistence": bool(_optional(pynvml.nvmlDeviceGetPersistenceMode, gpu)),
    }


def watch(gpu: Handle) -> Iterator[int]:
    """Register for the GPU's XID events, and return an endless iterator of their numbers."""
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
    return _xids(events)


def _require_responsive(gpu: Handle) -> None:
    """Raise NVMLError unless the GPU answers a query that every working GPU supports."""
    pynvml.nvmlDeviceGetMinorNumber(gpu)


def _xids(events: Handle) -> Iterator[int]:
    while True:
        try:
            yield pynvml.nvmlEventSetWait_v2(events, 60_000).eventData
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                raise


def _recovery_action(gpu: Handle) -> object:
    [field] = pynvml.nvmlDeviceGetFieldValues(gpu, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    return None if field.nvmlReturn else field.value.uiVal


def _if_supported(query: Callable[..., object], *arguments: object) -> object:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_ON_THIS_GPU:
            raise
        return None


def _optional(query: Callable[..., object], *arguments: object) -> object:
    try:
        return query(*arguments)
    except UnicodeDecodeError:
        return None
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _link_peer(gpu: Handle, link: int) -> object:
    if not _optional(pynvml.nvmlDeviceGetNvLinkState, gpu, link):
        return None
    if _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link) == _LINK_TO_SWITCH:
        return "switch"
    pci: Any = _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, gpu, link)
    if pci is None:
        return None
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _cuda_version(_gpu: Handle) -> str:
    version = pynvml.nvmlSystemGetCudaDriverVersion()
    return f"{version // 1000}.{version % 1000 // 10}"


_QUERIES: dict[str, Callable[[Handle], object]] = {
    "product": pynvml.nvmlDeviceGetName,
    "brand": lambda gpu: dict(enumerate(_BRANDS)).get(pynvml.nvmlDeviceGetBrand(gpu), "Unknown"),
    "architecture": lambda gpu: _ARCHITECTURES.get(
        pynvml.nvmlDeviceGetArchitecture(gpu), "Unknown"
    ),
    "compute_capability": lambda gpu: "{}.{}".format(
        *pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
    ),
    "driver_version": lambda _gpu: pynvml.nvmlSystemGetDriverVersion(),
    "cuda_version": _cuda_version,
    "addressing_mode": lambda gpu: _ADDRESSING_MODES.get(pynvml.nvmlDeviceGetAddressingMode(gpu)),
    "memory": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
}

CALLS: dict[str, Callable[..., object]] = {
    call.__name__: call
    for call in (
        *(describe, modes, checkup, compute_mode, mig.mig_layout),
        *(mig.describe_mig, mig.set_mig_mode, mig.create_partition, mig.destroy_partition),
    )
}
