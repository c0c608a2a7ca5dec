"""The node that the plugins are measured on."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plugin.sim.node import DRIVER_ROOT, SimNode, h100s
from plugin.sim.sandbox import Sandbox
from tests.rigs.driver import machine
from tests.rigs.driver.host import real_driver_host

GPUS = 8
_HOOK = "/usr/local/nvidia/toolkit/nvidia-cdi-hook"
_HOST_MOUNT, _DRIVER_MOUNT = "/run/pod/host", "/run/pod/driver-root"


@contextmanager
def gpu_node() -> Iterator[str]:
    """Gives the command of gpu-dra on it. Outside the driver rig, that gets a simulated node."""
    if machine.STATE.exists():
        with real_driver_host(GPUS) as node:
            _mount_as_in_a_pod(node)
            yield shlex.join(Sandbox.command) + " {flags}"
        return
    with tempfile.TemporaryDirectory() as folder:
        node = SimNode.build(Path(folder), h100s(GPUS))
        variables = (f"{name}={value}" for name, value in node.environment.items())
        yield shlex.join(["env", *variables, *Sandbox.command]) + " {flags}"


def nvml_starts() -> int | None:
    """How often any program has started NVML, counted once for each GPU that it opened."""
    if not machine.STATE.exists():
        return None
    return (machine.STATE / "log").read_bytes().count(b" nonblocking\n")


def _mount_as_in_a_pod(node: SimNode) -> None:
    """Every plugin finds the host and the driver by the variables that the GPU Operator sets."""
    node.put(_HOOK, "")
    # The real one can be waited for. A plain file would have to be polled.
    (kmsg := node.kernel.dev / "kmsg").unlink()
    os.mkfifo(kmsg)
    os.open(kmsg, os.O_RDWR)
    machine.mount("--mkdir", "--rbind", node.root, _HOST_MOUNT)
    machine.mount("--mkdir", "--rbind", node.driver_root, _DRIVER_MOUNT)
    del os.environ["LD_LIBRARY_PATH"]
    os.environ |= {
        "HOST_ROOT": _HOST_MOUNT,
        "DRIVER_ROOT_CTR_PATH": _DRIVER_MOUNT,
        "NVIDIA_DRIVER_ROOT": DRIVER_ROOT,
        "NVIDIA_CDI_HOOK_PATH": _HOOK,
        "IMAGE_NAME": "unused",
        "HTTP_ENDPOINT": "127.0.0.1:8080",
        "HEALTHCHECK_PORT": "8081",
    }
