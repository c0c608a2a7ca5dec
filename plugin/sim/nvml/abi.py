"""Passes C calls from pynvml to the simulated NVML's functions.

Arguments arrive as machine words: pointers, handles, and integers with junk in their upper half.
A handle holds the GPU's position among the simulated GPUs, plus one, and above that the id of a
GPU instance if it stands for one.
"""

import ctypes
import os
import time
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
import pynvml

from plugin.sim.hardware import ROOT_VARIABLE, STATE_FILE, Failure, Hardware, SimGpu, State
from plugin.sim.mig import instance_of

FUNCTIONS: dict[str, Callable[..., None]] = {}
_GPUS = 256


def _state() -> State:
    """Return the cached state, which callers share and must not change."""
    with open(f"{os.environ[ROOT_VARIABLE]}/{STATE_FILE}", "rb", 0) as file:
        return _decode(file.read())


@lru_cache(1)
def _decode(data: bytes) -> State:
    return msgspec.json.decode(data, type=State)


def dispatch(name: str, *words: int | None) -> int:
    """Run a function and give its nvmlReturn_t."""
    try:
        if name in _state().missing_functions:
            raise Failure("FUNCTION_NOT_FOUND")
        FUNCTIONS[name](*(word or 0 for word in words))
    except Failure as failure:
        return int(getattr(pynvml, f"NVML_ERROR_{failure}"))
    except Exception:
        traceback.print_exc()
        return int(pynvml.NVML_ERROR_UNKNOWN)
    return 0


class Library:
    """Stands in for the loaded library where there is no C compiler to make a real one."""

    def __init__(self, path: str, _mode: int) -> None:
        os.stat(path)

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 6)
        callback = prototype(lambda *words: dispatch(name, *words))
        return ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))


def export(function: Callable[..., None]) -> Callable[..., None]:
    count = function.__code__.co_argcount
    FUNCTIONS[function.__name__] = lambda *words: function(*words[:count])
    return function


def on_gpu(function: Callable[..., None]) -> Callable[..., None]:
    """Export a function whose first argument is a GPU's handle."""
    return _on_handle(function, lambda gpu, _gi: (gpu,))


def on_instance(function: Callable[..., None]) -> Callable[..., None]:
    """Export one that takes a MIG handle. It gets the GPU, and the instance if there is one."""
    return _on_handle(function, lambda gpu, gi: (gpu, instance_of(gpu, gi) if gi else None))


def _on_handle(
    function: Callable[..., None], meaning: Callable[[SimGpu, int], tuple[object, ...]]
) -> Callable[..., None]:
    name, count = function.__name__, function.__code__.co_argcount

    def call(handle: int, *words: int) -> None:
        gi, position = divmod(handle, _GPUS)
        gpu = list(_state().gpus.values())[position - 1]
        inject_fault(gpu.address, name)
        function(*(*meaning(gpu, gi), *words)[:count])

    FUNCTIONS[name] = call
    return function


def put_handle(pointer: int, address: str, gi: int = 0) -> None:
    position = list(_state().gpus).index(address)
    ctypes.c_void_p.from_address(pointer).value = gi * _GPUS + position + 1


def uint(word: int) -> int:
    return word & 0xFFFFFFFF


def put(pointer: int, value: int) -> None:
    ctypes.c_uint.from_address(pointer).value = value


def put_text(pointer: int, text: str) -> None:
    ctypes.memmove(pointer, text.encode() + b"\0", len(text.encode()) + 1)


def inject_fault(address: str, function: str) -> None:
    def current() -> str | None:
        faults = _state().gpus[address].faults
        return faults.get(function) or faults.get("*")

    if (fault := current()) == "hang" and function != "nvmlEventSetWait_v2":
        Hardware().log("nvml", f"stuck {address}")
    while fault == "hang":
        time.sleep(0.02)
        fault = current()
    if fault == "crash":
        os.abort()
    if fault:
        raise Failure(fault)
