"""The NVML worker process. Run as a program, this module is the fork server that starts them.

A worker takes one request at a time from its socket, as a line of JSON, and answers with a line.
The first requests are `confine` and `open`. After `watch`, events come between the answers.
"""

import ctypes
import functools
import json
import os
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pynvml

from plugin.host.nvml import calls, isolation, memory
from plugin.host.nvml.forkserver import ForkServer

Json = dict[str, Any]

_KINDS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "reset",
    pynvml.NVML_ERROR_IN_USE: "busy",
}
_HIDDEN = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)
_READ_PERSISTENCE = ("describe", "modes", "checkup", "set_persistence")


class _Failure(Exception):
    """A request has failed. The arguments are the message and the kind of an `NvmlError`."""


class _Worker:
    """Answers the daemon's requests on one socket, by calling NVML."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._library = ""
        self._persistenced: str | None = None
        """The folder of that daemon's socket. None unless we have a mount namespace for it."""
        self._watched: set[str] = set()

    def serve(self) -> None:
        own: dict[str, Callable[..., object]] = {
            "confine": self._confine,
            "open": self._open,
            "watch": self._watch,
            "run": self._run,
            "set_persistence": self._set_persistence,
        }
        for line in self._channel.makefile("rb"):
            request = json.loads(line)
            name, address, arguments = request["call"], request["address"], request["arguments"]
            try:
                if name in _READ_PERSISTENCE and self._persistenced:
                    with suppress(OSError):  # A rebind is then refused: that daemon has it open.
                        isolation.reveal_persistenced(self._persistenced)
                if name in own:
                    result = own[name](address, **arguments)
                else:
                    result = calls.CALLS[name](_handle(address), **arguments)
            except Exception as error:
                self._send(_describe(error))
            else:
                self._send({"result": result})

    def _confine(self, address: str, proc: str, persistenced: str) -> None:
        if not os.path.isdir(gpus := f"{proc}/driver/nvidia/gpus"):
            raise _Failure(f"{gpus} is not visible", "unconfined")
        if (minor := isolation.minor_number(gpus, address)) is None:
            raise _Failure(f"the driver does not list it in {gpus}", "missing")
        try:
            isolation.confine(minor)
        except OSError as error:
            raise _Failure(f"{error.filename or 'mknod'}: {error.strerror}", "unconfined") from None
        self._persistenced = persistenced

    def _open(self, _address: str, library: str) -> None:
        """Initialise NVML, which opens every GPU in view. With NO_ATTACH it would find none."""
        self._library = library
        try:
            # pynvml would search our container's own paths, and insist on unused symbols.
            pynvml.nvmlLib = ctypes.CDLL(library, os.RTLD_LAZY)
            pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_GPUS)
        except (OSError, pynvml.NVMLError) as error:
            raise _Failure(f"NVML does not initialise: {error}", "driver") from None

    def _watch(self, address: str) -> None:
        if address not in self._watched:
            xids = calls.watch(_handle(address))
            self._watched.add(address)
            with suppress(OSError):
                memory.release_zero_pages(self._library)  # This worker is going to last.
            threading.Thread(target=self._forward, args=[address, xids], daemon=True).start()

    def _forward(self, address: str, xids: Iterator[int]) -> None:
        try:
            for xid in xids:
                self._send({"event": address, "result": xid})
        except pynvml.NVMLError as error:
            self._watched.remove(address)
            self._send({"event": address, **_describe(error)})

    def _set_persistence(self, address: str, enabled: bool, legacy: bool = False) -> None:
        """Set the mode through nvidia-persistenced if it runs, or with `legacy` in the kernel."""
        if legacy and self._persistenced is not None:
            with isolation.persistenced_hidden():
                calls.set_persistence(_handle(address), enabled)
        else:
            calls.set_persistence(_handle(address), enabled)

    def _run(self, _address: str, argv: list[str], env: dict[str, str]) -> Json:
        """Run one of the driver's programs. It sees what we see, and is killed along with us.

        It also inherits our socket, so that the daemon can tell if it is stuck in the kernel.
        """
        self._channel.set_inheritable(True)
        with open(os.memfd_create("output"), "rb") as output:
            streams = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
            try:
                pid = os.posix_spawn(argv[0], argv, os.environ | env, file_actions=streams)
            except OSError as error:
                raise _Failure(f"cannot run {argv[0]}: {error.strerror}", "") from None
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            text = os.pread(output.fileno(), 65536, 0).decode(errors="replace")
        return {"status": status, "output": text}

    def _send(self, message: Json) -> None:
        with self._sending:
            self._channel.sendall(json.dumps(message).encode() + b"\n")


@functools.cache  # NVML searches sysfs each time, which takes longer than most queries.
def _handle(address: str) -> calls.Handle:
    try:
        return pynvml.nvmlDeviceGetHandleByPciBusId(address)
    except pynvml.NVMLError as error:
        if error.value in _HIDDEN:  # As after a drain, or a start that failed.
            raise _Failure(f"NVML says: {error}", "missing") from None
        raise


def _describe(error: Exception) -> Json:
    if isinstance(error, _Failure):
        return dict(zip(("error", "kind"), error.args, strict=True))
    if isinstance(error, pynvml.NVMLError):
        return {"error": f"NVML says: {error}", "kind": _KINDS.get(error.value, "")}
    return {"error": traceback.format_exc(limit=-1).strip(), "kind": ""}


def main(control: socket.socket) -> None:
    ForkServer(control, lambda channel: _Worker(channel).serve()).run()


if __name__ == "__main__":
    with socket.socket(fileno=0) as standard_input:
        daemon = standard_input.dup()
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # In its place, for nvidia-smi.
    main(daemon)
