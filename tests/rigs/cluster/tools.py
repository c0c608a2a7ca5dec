"""The cache of programs, images and driver files that clusters share."""

import fcntl
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import images
from .layout import CACHE, STATE
from .packages import from_conda, from_debian
from .shell import say, sh

KUBERNETES = {"1.32": "1.32.3", "1.33": "1.33.4", "1.34": "1.34.3"}
CONDA_TOOLS = ["kubernetes-helm=4", "runc=1.4", "cni-plugins=1"]
DEBIAN_TOOLS = ["containerd", "etcd-server", "busybox-static", "catatonit"]
DEBIAN_GLIBC = ["libc6", "libc-bin"]
REDHAT_GLIBC = ["sysroot_linux-64=2.34"]  # repackaged from the RPMs of a Red Hat 9 rebuild
DEBIAN_DRIVER = [
    "libcuda1",
    "libnvidia-ml1",
    "libnvidia-nvvm4",
    "libnvidia-pkcs11-openssl3",
    "libnvidia-ptxjitcompiler1",
    "nvidia-smi",
]
STABLE = "trixie"  # the glibc and the driver do not follow --debian-suite


def install(version: str, suite: str) -> dict[str, Path]:
    """Fill the cache where needed and return the directory of each group of tools."""
    kubernetes = [f"kubernetes-{part}={version}" for part in ("server", "node", "client")]
    with locked_cache():
        debian = cached(f"debian-{suite}", lambda d: install_runtime(d, suite))
        return {
            "kubernetes": cached(f"kubernetes-{version}", lambda d: from_conda(d, kubernetes)),
            "conda": conda_tools(),
            "debian": debian,
            "glibc": cached("glibc-images", lambda d: install_glibc_images(d, debian)),
            "driver": cached(f"driver-{STABLE}", install_driver),
        }


def install_helm() -> Path:
    """For tests that need no cluster, and so no root."""
    with locked_cache():
        return conda_tools() / "bin/helm"


def conda_tools() -> Path:
    return cached("conda-tools", lambda d: from_conda(d, CONDA_TOOLS))


@contextmanager
def locked_cache() -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    directory = CACHE / name
    if not (directory / ".complete").exists():
        say(f"installing {name}")
        shutil.rmtree(directory, ignore_errors=True)
        fill(directory)
        (directory / ".complete").touch()
    return directory


def install_runtime(prefix: Path, suite: str) -> None:
    from_debian(prefix, suite, DEBIAN_TOOLS)
    binaries = prefix / "usr/bin"
    for program in ("containerd", "etcd"):  # fails here if the suite outgrows the system's libc
        sh(binaries / program, "--version")
    images.write_pause(prefix / "pause.tar", binaries / "catatonit")
    images.write_busybox(prefix / "busybox.tar", binaries / "busybox")


def install_glibc_images(directory: Path, runtime: Path) -> None:
    directory.mkdir()
    busybox = runtime / "usr/bin/busybox"
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        debian, conda = Path(scratch, "debian"), Path(scratch, "conda")
        from_debian(debian, STABLE, DEBIAN_GLIBC)
        images.write_debian(directory / "debian.tar", busybox, debian)
        from_conda(conda, REDHAT_GLIBC)
        sysroot = conda / "x86_64-conda-linux-gnu/sysroot"
        images.write_redhat(directory / "redhat.tar", busybox, sysroot)


def install_driver(prefix: Path) -> None:
    from_debian(prefix, STABLE, DEBIAN_DRIVER, component="non-free")


def link_tools(tools: dict[str, Path]) -> None:
    """Gather the programs in one directory, so that nothing else of theirs gets on PATH."""
    (STATE / "bin").mkdir()
    servers = "kube-apiserver kube-controller-manager kube-scheduler"
    for directory, programs in {
        tools["kubernetes"] / "bin": f"{servers} kubelet kubectl",
        tools["conda"] / "bin": "helm runc",
        tools["debian"] / "usr/bin": "etcd containerd containerd-shim-runc-v2 ctr",
    }.items():
        for program in programs.split():
            (STATE / "bin" / program).symlink_to(directory / program)
