"""nvidia-cuda-mps-control: with -f the daemon, and otherwise its client.

The daemon writes each command that it takes to `control.log`, and does nothing else with it.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path


def serve(path: Path, log: Path) -> None:
    with socket.socket(socket.AF_UNIX) as server, log.open("a", buffering=1) as commands:
        path.unlink(missing_ok=True)
        server.bind(str(path))
        server.listen()
        print(
            "start", os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], *sys.argv[1:], file=commands
        )
        command = ""
        while command != "quit":
            with server.accept()[0] as client:
                command = client.recv(4096).decode().strip()
                if not command.startswith("get_"):
                    print(command, file=commands)
                with suppress(OSError):
                    client.sendall(b"100.0\n")
        path.unlink()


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
    if "-f" in sys.argv:
        serve(control, Path(os.environ["CUDA_MPS_LOG_DIRECTORY"], "control.log"))
    else:
        ask(control)
