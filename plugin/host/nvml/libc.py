"""The system calls that a worker needs and Python 3.11 lacks. Each raises OSError."""

import ctypes
import os
import signal

MS_RDONLY = 1
MS_REMOUNT = 1 << 5
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_SLAVE = 1 << 19
_CLONE_NEWNS = 0x20000
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_MADV_DONTNEED = 4

_libc = ctypes.CDLL(None, use_errno=True)


def unshare_mounts() -> None:
    _check(_libc.unshare(_CLONE_NEWNS), "unshare")


def mount(source: str, target: str, kind: str = "", flags: int = 0) -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), None), f"mount on {target}")


def unmount(target: str) -> None:
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"umount of {target}")


def die_with_parent() -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")


def discard_pages(address: int, length: int) -> None:
    """Free private, anonymous pages. They then read as zeros until they are written."""
    span = ctypes.c_void_p(address), ctypes.c_size_t(length)
    _check(_libc.madvise(*span, _MADV_DONTNEED), "madvise")


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
