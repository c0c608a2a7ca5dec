"""Simulates NVML's XID events, and the counters that show a GPU's health."""

import ctypes
import itertools
import time
from collections import defaultdict

import pynvml

from plugin.sim import opens
from plugin.sim.hardware import Hardware, SimGpu
from plugin.sim.nvml.abi import export, inject_fault, on_gpu

_event_sets: dict[int, dict[str, int]] = defaultdict(dict)
"""By handle: the GPUs that are registered with each, and how many events each has had."""
_handles = itertools.count(1)


def _xids(address: str) -> list[int]:
    lines = (line.split() for line in Hardware().logged("xids"))
    return [int(xid) for source, xid in lines if source == address]


@export
def nvmlEventSetCreate(out: int) -> None:
    ctypes.c_void_p.from_address(out).value = next(_handles)


@on_gpu
def nvmlDeviceRegisterEvents(gpu: SimGpu, _kinds: int = 0, events: int = 1) -> None:
    _event_sets[events][gpu.address] = len(_xids(gpu.address))
    Hardware().log("nvml", f"watch {gpu.address}")


@export
def nvmlEventSetWait_v2(events: int, out: int) -> None:
    seen = _event_sets[events]
    while True:
        for address, count in seen.items():
            if news := _xids(address)[count:]:
                seen[address] += 1
                event = pynvml.c_nvmlEventData_t.from_address(out)
                event.eventType, event.eventData = pynvml.nvmlEventTypeXidCriticalError, news[0]
                return
            inject_fault(address, "nvmlEventSetWait_v2")
        time.sleep(0.2)


@on_gpu
def nvmlDeviceGetTotalEnergyConsumption(gpu: SimGpu, out: int) -> None:
    """Count from the GPU's start, which without persistence mode is each first open."""
    since = max(gpu.powered_at, opens.started_at.get(gpu.address) or 0)
    ctypes.c_ulonglong.from_address(out).value = 1 + int((time.time() - since) * 70_000)
    Hardware().log("nvml", f"checkup {gpu.address}")


@on_gpu
def nvmlDeviceGetFieldValues(gpu: SimGpu, _count: int, out: int) -> None:
    field = pynvml.c_nvmlFieldValue_t.from_address(out)
    known = field.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    field.nvmlReturn = 0 if known else pynvml.NVML_ERROR_NOT_SUPPORTED
    field.value.uiVal = gpu.recovery_action
