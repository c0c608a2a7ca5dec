"""What runs in a daemon that was forked rather than started.

Under emulation the daemon's imports take many seconds, and those of the NVML workers several. So
one process imports this module and is forked for each daemon. It makes no gRPC object itself, since
none would survive the fork.
"""

import ctypes
import gc
import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace
from typing import NoReturn

import plugin.cli.serve
import plugin.daemon.dra
import plugin.daemon.main
import plugin.sim.programs  # noqa: F401
from plugin.cli.main import gpu_dra
from plugin.host.nvml import launcher, worker
from plugin.sim.nvml import install
from tests.support import steps

_CLONE_NEWNS, _CLONE_NEWPID = 0x20000, 0x20000000

gc.freeze()  # A collection would touch, and so copy, every page.


def serve(flags, environment, log_file, *, pid_namespace, own_proc, fork_workers) -> NoReturn:
    os.environ.clear()
    os.environ.update(environment)
    with open(log_file, "ab") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    if pid_namespace:
        _become_init()
    if own_proc:
        _unshare(_CLONE_NEWNS)
        subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
    if fork_workers:
        _fork_nvml_parent()
    if folder := environment.get(steps.VARIABLE):
        steps.watch(folder)
    sys.argv = ["gpu-dra", "serve", *flags]
    sys.exit(gpu_dra())


def _become_init() -> None:
    """Go on as PID 1 of a new namespace. The caller stays to reap it, as a runtime's shim does."""
    _unshare(_CLONE_NEWPID)
    if init := os.fork():
        os.waitpid(init, 0)
        os._exit(0)


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "unshare")


def _fork_nvml_parent() -> None:
    """Where the daemon would start Python for the workers' parent, give it one that is forked."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            install()
            worker.main(theirs)
        finally:
            os._exit(0)
    theirs.close()
    parent = SimpleNamespace(control=ours, reaper=threading.main_thread())
    launcher._Parent = lambda: parent
