"""What a machine needs before it can build and boot a guest."""

import os
import platform
import shutil

PACKAGE_OF = {
    "qemu-system-x86_64": "qemu-system-x86",
    "depmod": "kmod",
    "gcc-12": "gcc-12",
    "make": "make",
    "setpriv": "util-linux",
    "xz": "xz-utils",
    "zstd": "zstd",
}


def missing_packages():
    path = os.environ["PATH"] + ":/usr/sbin"
    return [package for tool, package in PACKAGE_OF.items() if not shutil.which(tool, path=path)]


def unmet_prerequisite():
    """Advice on what this machine lacks, if it lacks anything."""
    if platform.machine() != "x86_64" or _release() != ("debian", "12"):
        return "use Debian 12 on x86-64; an unprivileged container will do"
    if missing := missing_packages():
        return f"run `apt-get install {' '.join(missing)}`"
    return None


def _release():
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return release["ID"], release.get("VERSION_ID")
