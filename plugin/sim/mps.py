"""Simulates nvidia-cuda-mps-control: with -f the daemon, and otherwise its client.

The daemon writes each command that it takes to `control.log`. It keeps limits, and enforces none.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

_MULTI_USER_FROM = 555


def serve(path: Path, log: Path) -> None:
    settings = {"default_active_thread_percentage": "100.0"}
    with socket.socket(socket.AF_UNIX) as server, log.open("a", buffering=1) as commands:
        path.unlink(missing_ok=True)
        server.bind(str(path))
        server.listen()
        print(
            "start", os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], *sys.argv[1:], file=commands
        )
        command = ""
        while command != "quit":  # Which leaves the socket behind.
            with server.accept()[0] as client:
                command = client.recv(4096).decode().strip()
                if not command.startswith("get_"):
                    print(command, file=commands)
                with suppress(OSError):
                    client.sendall(f"{_answer(command, settings)}\n".encode())


def _answer(command: str, settings: dict[str, str]) -> str:
    """Apply a command and return its reply. A value out of range is ignored, with no error."""
    verb, _, rest = command.partition("_")
    if verb == "get":
        return settings.get(rest, "")
    name, _, value = rest.rpartition(" ")
    if name == "default_active_thread_percentage":
        if 0 < int(value) <= 100:
            settings[name] = f"{value}.0"
        return settings[name]
    if name.startswith("default_device_pinned_mem_limit"):
        mebibytes = int(value.removesuffix("M"))
        settings[name] = value if mebibytes < 1024 else f"{mebibytes // 1024}G"
    return ""


def ask(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as client:
        try:
            client.connect(str(path))
        except OSError:
            sys.exit("Cannot find MPS control daemon process")
        client.sendall(sys.stdin.buffer.read())
        print(client.recv(4096).decode(), end="")


if __name__ == "__main__":
    control = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control")
    release = int(os.environ.get("GPU_DRA_SIM_RELEASE", _MULTI_USER_FROM))
    if "-f" in sys.argv and ("-multiuser-server" not in sys.argv or release >= _MULTI_USER_FROM):
        serve(control, Path(os.environ["CUDA_MPS_LOG_DIRECTORY"], "control.log"))
    else:
        ask(control)
