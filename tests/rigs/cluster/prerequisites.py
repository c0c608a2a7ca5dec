"""What a machine needs before it can run a cluster."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from .packages import DEBIAN_KEYRING

PACKAGE_OF = {
    "buildah": "buildah",
    "hostname": "hostname",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "nsenter": "util-linux",
    "openssl": "openssl",
    "ps": "procps",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


def unmet_prerequisites() -> list[str]:
    """What this machine lacks, each as advice on how to get it."""
    if platform.machine() != "x86_64" or not Path(DEBIAN_KEYRING).exists():
        return ["use Debian 12 or later on x86-64: a virtual machine or a privileged container"]
    advice = []
    if packages := {package for tool, package in PACKAGE_OF.items() if not shutil.which(tool)}:
        advice.append(f"run `apt-get install {' '.join(sorted(packages))}`")
    if not shutil.which("micromamba"):
        advice.append("put conda-forge's `micromamba` on PATH")
    if os.geteuid() != 0:
        advice.append("run as root")
    elif shutil.which("unshare") and not can_create_namespaces():
        advice.append("allow new namespaces: in a container, make it privileged")
    return advice


def can_create_namespaces() -> bool:
    probe = ["unshare", "--mount", "--net", "--pid", "--fork", "true"]
    return subprocess.run(probe, capture_output=True).returncode == 0
