"""Simulates an NVML worker's mount namespace, since a real one needs root.

What a process has in view is kept in its environment, so that its children inherit it.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from plugin.sim.hardware import Hardware

GPU_IN_VIEW, _PERSISTENCED_IN_VIEW = "GPU_DRA_SIM_MINOR", "GPU_DRA_SIM_PERSISTENCED"


def confine(minor: int) -> None:
    if not Hardware().read().privileged:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM), "unshare")
    os.environ[GPU_IN_VIEW] = str(minor)


def reveal_persistenced(folder: str) -> None:
    if os.path.exists(f"{folder}/socket"):
        os.environ[_PERSISTENCED_IN_VIEW] = folder


@contextmanager
def persistenced_hidden() -> Iterator[None]:
    os.environ.pop(_PERSISTENCED_IN_VIEW, None)
    yield


def sees_persistenced() -> bool:
    return _PERSISTENCED_IN_VIEW in os.environ


def sees_gpu(minor: int) -> bool:
    """Whether this process can open the GPU.

    This holds in a real namespace too: NVML makes any node that it lacks, unless /dev is read-only.
    """
    if GPU_IN_VIEW in os.environ:
        return os.environ[GPU_IN_VIEW] == str(minor)
    is_sealed = os.statvfs("/dev").f_flag & os.ST_RDONLY and os.path.exists("/dev/nvidiactl")
    return not is_sealed or os.path.exists(f"/dev/nvidia{minor}")
