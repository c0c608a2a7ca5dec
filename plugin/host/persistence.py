"""Persistence mode, which keeps a GPU open and so blocks its unbind."""

import logging

from plugin.host.nvml.client import Nvml, NvmlError
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

DAEMON = "nvidia-persistenced"[:15]  # As the kernel cuts a process's name.


def restore(nvml: Nvml, library: str, address: str, deadline: Deadline, *, legacy: bool) -> None:
    """Turn it on through nvidia-persistenced, or with `legacy` by the kernel's own flag.

    The flag also serves if that daemon does not take back a GPU that has been away.
    """
    if not legacy:
        try:
            nvml.call(library, "set_persistence", address, deadline, enabled=True)
            return
        except NvmlError as error:
            if error.kind:
                raise
            log.warning("nvidia-persistenced does not take %s back: %s", address, error)
    nvml.call(library, "set_persistence", address, deadline, enabled=True, legacy=True)
