"""The cluster's first process, which turns new namespaces into a private node."""

import os
import signal
from pathlib import Path
from typing import NoReturn

from .layout import API_IP, NODE_IP, NODE_NAME, SCRATCH, STATE
from .shell import Failure, sh, write

DEVICES = ["null", "zero", "full", "random", "urandom", "tty", "kmsg"]
STREAMS = ["fd", "stdin", "stdout", "stderr"]

# The kubelet sets these machine-wide values when it starts. It gets plain files instead.
KUBELET_SYSCTLS = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
]


def init() -> NoReturn:
    """PID 1 of the cluster: isolate it, then collect exited processes until killed."""
    if os.getpid() != 1:
        raise Failure("this subcommand is internal")
    isolate_files()
    isolate_kernel()
    sh("mount", "--make-rshared", "/")  # for mountPropagation; the link to the machine is cut

    sh("hostname", NODE_NAME)
    sh("ip", "link", "set", "lo", "up")
    sh("ip", "address", "add", f"{API_IP}/32", "dev", "lo")
    # With a fixed MAC address, pods' ARP entries stay valid as other pods come and go.
    sh("ip", "link", "add", "cni0", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    sh("ip", "address", "add", f"{NODE_IP}/24", "dev", "cni0")

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    (STATE / "isolated").touch()
    while True:
        signal.pause()


def bind(source: Path | str, target: Path | str) -> None:
    sh("mount", "--bind", source, target)


def isolate_files() -> None:
    sh("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")

    for target in ("/etc", "/var/lib"):  # the machine's content, with private changes on top
        upper, work = (SCRATCH / Path(target).name / part for part in ("upper", "work"))
        upper.mkdir(parents=True)
        work.mkdir()
        layers = f"lowerdir={target},upperdir={upper},workdir={work}"
        sh("mount", "-t", "overlay", "-o", layers, "overlay", target)
    for target in ("/var/lib/kubelet", "/var/lib/containerd", "/var/log"):
        source = STATE / "node" / Path(target).name
        source.mkdir(parents=True)
        Path(target).mkdir(exist_ok=True)
        bind(source, target)
    for target, text in {
        "/etc/hosts": f"127.0.0.1 localhost\n{NODE_IP} {NODE_NAME}\n",
        "/etc/resolv.conf": "nameserver 127.0.0.1\n",
    }.items():
        Path(target).unlink(missing_ok=True)  # it may be a link to somewhere that is not private
        write(target, text)
    for target in ("/etc/cdi", "/etc/containerd", "/run/cdi", "/run/lock"):
        Path(target).mkdir(exist_ok=True)
    sh("mount", "-t", "tmpfs", "tmpfs", "/etc/containerd")
    Path("/etc/containerd/config.toml").symlink_to(STATE / "containerd.toml")  # for the doctor

    # A small /dev: tests can add fake GPU nodes, and privileged pods get no disks.
    dev = SCRATCH / "dev"
    dev.mkdir()
    sh("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", dev)
    sh(
        "cp",
        "-a",
        *(f"/dev/{name}" for name in DEVICES + STREAMS),
        *Path("/dev").glob("nvidia*"),
        dev,
    )
    (dev / "shm").mkdir()
    (dev / "pts").mkdir()
    (dev / "ptmx").symlink_to("pts/ptmx")
    sh("mount", "-t", "tmpfs", "tmpfs", dev / "shm")
    sh("mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", dev / "pts")
    sh("mount", "--move", dev, "/dev")


def isolate_kernel() -> None:
    """Make /sys and /proc/sys read-only, except for cgroups and network settings."""
    cgroups = SCRATCH / "cgroup"
    cgroups.mkdir()
    sh("mount", "--move", "/sys/fs/cgroup", cgroups)
    sh("mount", "-t", "sysfs", "sysfs", "/sys")  # a new mount shows this namespace's interfaces
    sh("mount", "-o", "remount,bind,ro", "/sys")
    sh("mount", "--move", cgroups, "/sys/fs/cgroup")

    bind("/proc/sys", "/proc/sys")
    bind("/proc/sys/net", "/proc/sys/net")
    sh("mount", "-o", "remount,bind,ro", "/proc/sys")
    for name in KUBELET_SYSCTLS:
        real = Path("/proc/sys", name)
        bind(write(SCRATCH / "sysctl" / name, real.read_text()), real)
