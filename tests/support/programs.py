"""Forks the simulated host's programs, whose imports would cost more than all the rest of a test.

What the daemon starts is still a process of its own, which lasts as long as the work does.
"""

import multiprocessing
import os
import signal
import socket
import sys
import traceback

from plugin.sim.hardware import ROOT_VARIABLE
from plugin.sim.namespace import GPU_IN_VIEW
from plugin.sim.opens import close_gpus
from plugin.sim.programs import PROGRAMS

_PYTHON = """\
#!/bin/sh
[ "$3" = plugin.sim.programs ] || exec {python} "$@"
shift 3
exec {python} -IS -c '
import _socket, posix, sys
server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
server.connect("{address}")
streams = b"".join(n.to_bytes(4, sys.byteorder) for n in range(3))
rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams
minor = posix.environ.get(b"{variable}", b"").decode()
server.sendmsg(["\\0".join([minor, *sys.argv[1:]]).encode()], [rights])
sys.exit(server.recv(1) != b"0")
' "$@"
"""


def fork_programs(node, sandbox):
    """Takes effect when the daemon next starts. Returns the process to kill in the end."""
    address = str(node.root / "sim/programs.sock")
    script = _PYTHON.format(python=sys.executable, address=address, variable=GPU_IN_VIEW)
    python = node.put("sim/python", script)
    python.chmod(0o755)
    sandbox.environment["GPU_DRA_SIM_PYTHON"] = str(python)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(address)
        server.listen()
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_serve, args=[server, str(node.root)], daemon=True)
        process.start()
    return process


def _serve(server, root):
    os.environ[ROOT_VARIABLE] = root
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No zombies.
    while True:
        with server.accept()[0] as client:
            if os.fork() == 0:
                try:
                    client.send(_run(client))
                finally:
                    os._exit(0)


def _run(client):
    argv, streams, *_ = socket.recv_fds(client, 4096, 3)
    minor, name, *arguments = argv.decode().split("\0")
    if minor:
        os.environ[GPU_IN_VIEW] = minor
    with open(streams[0]) as sys.stdin, open(streams[1], "w") as sys.stdout:
        try:
            PROGRAMS[name](*arguments)
            close_gpus()  # As its exit would, before the daemon hears of that.
            return b"0"
        except SystemExit as error:
            print(error)
        except Exception:
            print(traceback.format_exc())
    return b"1"
