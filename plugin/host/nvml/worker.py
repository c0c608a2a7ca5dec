"""The NVML worker: `python -m plugin.host.nvml.worker LIBRARY FD...`.

Each descriptor is a socket that carries one request and its answers, as lines of JSON. The worker
pays for Python's start once and then forks for each, so a GPU that hangs or crashes NVML takes
only its own process with it. That process exits as soon as the other end stops sending.
"""

import ctypes
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import pynvml

from plugin.host.nvml.calls import CALLS

_KINDS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "reset",
    pynvml.NVML_ERROR_IN_USE: "busy",
}


def main(library: str, descriptors: list[int]) -> None:
    for descriptor in descriptors:
        if os.fork() == 0:
            for other in descriptors[descriptors.index(descriptor) + 1 :]:
                os.close(other)
            _serve(library, descriptor)
        os.close(descriptor)
    for _ in descriptors:
        os.wait()


def _serve(library: str, descriptor: int) -> NoReturn:
    try:
        with open(descriptor, "rb", buffering=0, closefd=False) as stream:
            request = json.loads(stream.readline())
        threading.Thread(target=_exit_on_hangup, args=[descriptor], daemon=True).start()
        for answer in _answers(library, **request):
            os.write(descriptor, json.dumps(answer).encode() + b"\n")
    except Exception:
        failure = {"error": traceback.format_exc(limit=-1).strip()}
        os.write(descriptor, json.dumps(failure).encode() + b"\n")
    finally:
        os._exit(0)  # Closes every GPU, and unlike nvmlShutdown takes no lock in the library.


def _exit_on_hangup(descriptor: int) -> None:
    try:
        os.read(descriptor, 1)
    finally:
        os._exit(1)


def _answers(
    library: str, call: str, address: str, arguments: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    try:
        # pynvml would search our container's own paths, and insist on symbols that we never use.
        pynvml.nvmlLib = ctypes.CDLL(library, os.RTLD_LAZY)
        pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_GPUS | pynvml.NVML_INIT_FLAG_NO_ATTACH)
    except (OSError, pynvml.NVMLError) as error:
        yield {"error": f"NVML does not initialise: {error}", "kind": "driver"}
        return
    try:
        result = CALLS[call](_open_gpu(address, may_open_all=call != "watch"), **arguments)
        for item in result if isinstance(result, Iterator) else [result]:
            yield {"result": item}
    except pynvml.NVMLError as error:
        yield {"error": f"NVML says: {error}", "kind": _KINDS.get(error.value, "")}


def _open_gpu(address: str, *, may_open_all: bool) -> object:
    try:
        return pynvml.nvmlDeviceGetHandleByPciBusId(address)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST or not may_open_all:
            raise
    # NVML does not promise to attach a GPU on demand. Let it attach them all, for this call.
    pynvml.nvmlShutdown()
    pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_GPUS)
    return pynvml.nvmlDeviceGetHandleByPciBusId(address)


if __name__ == "__main__":
    main(sys.argv[1], [int(word) for word in sys.argv[2:]])
