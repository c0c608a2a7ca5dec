"""Restores a GPU's persistence mode, which is turned off for an unbind as it holds the GPU open."""

import logging

from plugin.host.nvml.client import Nvml, NvmlError
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

DAEMON = "nvidia-persistenced"[:15]  # As the kernel cuts a process's name.


def restore(nvml: Nvml, library: str, address: str, deadline: Deadline, *, legacy: bool) -> None:
    """Turn persistence mode on through nvidia-persistenced, or with `legacy` in the kernel.

    The kernel's flag is also the fallback if that daemon refuses a GPU that was rebound.
    """
    if not legacy:
        try:
            nvml.call(library, "set_persistence", address, deadline, enabled=True)
            return
        except NvmlError as error:
            if error.kind:  # A hang or a lost GPU, and not the daemon's refusal.
                raise
            log.warning("nvidia-persistenced does not take %s back: %s", address, error)
    nvml.call(library, "set_persistence", address, deadline, enabled=True, legacy=True)
