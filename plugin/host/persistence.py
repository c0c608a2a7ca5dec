"""Persistence mode, which keeps a GPU open and so blocks its unbind."""

import logging

from plugin.host.binder import Binder
from plugin.host.children import StillRunning
from plugin.host.driver import Driver
from plugin.host.nvml.client import Nvml
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

DAEMON = "nvidia-persistenced"[:15]  # As the kernel cuts a process's name.
_SOCKET = "/run/nvidia-persistenced/socket"


def set_persistence(
    nvml: Nvml, binder: Binder, driver: Driver, address: str, enabled: bool, deadline: Deadline
) -> None:
    """Through nvidia-persistenced if it runs, whose socket is found only from the driver's root.

    That daemon does not always take back a GPU that has been away. NVML then sets the kernel's
    older form of the mode.
    """
    nvml.let_go(address, deadline.share(0.25))
    root = driver.files.root
    if root.exists(_SOCKET):
        argv = ["chroot", root.view, "nvidia-smi", "-i", address, "-pm", str(int(enabled))]
        try:
            binder.run(f"`nvidia-smi -pm` for {address}", argv)
        except StillRunning:
            raise
        except PluginError as error:
            log.info("%s: %s", address, error)
    nvml.call(driver.nvml_library, "set_persistence", address, deadline, enabled=enabled)
