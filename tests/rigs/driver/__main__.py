"""Runs a command on NVIDIA's real user-space driver, with a stand-in for the kernel module."""

import argparse
import fcntl
import os
import platform
import shutil
import socket
import struct
import sys
from pathlib import Path

from tests.rigs.driver import machine
from tests.rigs.driver.install import KEYRING, PACKAGES, install
from tests.rigs.driver.machine import DRIVER_ROOT, mount
from tests.rigs.kernel.shell import Failure, call

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
OWN_FAILURE = 125


def obstacle() -> str | None:
    if Path("/sys/module/nvidia").exists():
        return "an NVIDIA driver is loaded here, and the command could reach its GPUs"
    if platform.machine() != "x86_64" or not Path(KEYRING).exists():
        return "it needs Debian on x86-64"
    if not shutil.which("gcc"):
        return "it needs a C compiler: install gcc, libc6-dev and libtirpc3"
    return "it needs root, to make mounts and device nodes" if os.geteuid() else None


def run(args: argparse.Namespace) -> None:
    if why := obstacle():
        if args.action == "run" or os.environ.get("CI") == "true":
            raise Failure(why)
        print(f"SKIPPED the tier on NVIDIA's real libraries: {why}")
        return
    install(args.suite)
    namespaces = ["--mount", "--propagation=private", "--ipc", "--pid", "--mount-proc"]
    options = [f"--suite={args.suite}", f"--gpus={args.gpus}"]
    if args.keep_network:
        options.append("--keep-network")
    else:
        namespaces.append("--net")
    again = [sys.executable, "-m", __package__, "inside", *options, "--", *args.command]
    os.execvp("unshare", ["unshare", *namespaces, "--kill-child", *again])


def inside(args: argparse.Namespace) -> None:
    """The first process of the new namespaces. Its end takes all the others with it."""
    if os.getpid() != 1:
        raise Failure("`inside` is for `run` alone")
    root, stand_in = install(args.suite)
    if not args.keep_network:
        start_loopback()
    machine.mount_tmpfs("/run")
    replace_dev()
    DRIVER_ROOT.mkdir(parents=True)
    mount("--bind", "-o", "ro", root, DRIVER_ROOT)
    for name in ("dev", "run"):
        mount("--bind", f"/{name}", DRIVER_ROOT / name)
    show_modules(machine.driver_version())
    machine.boot(args.gpus)
    machine.preload(stand_in, Path("/run/real-nvml-preload"))

    os.environ["PATH"] = f"{DRIVER_ROOT}/usr/bin:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = str(DRIVER_ROOT / machine.LIBRARIES)
    child = os.spawnvp(os.P_NOWAIT, args.command[0], args.command)
    while (ended := os.wait())[0] != child:  # Daemons that the command starts end up as ours.
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    sys.exit(status if status >= 0 else 128 - status)


def start_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def replace_dev() -> None:
    """As root, NVIDIA's programs make device nodes, so they must never see the machine's /dev."""
    dev = Path("/run/dev")
    machine.mount_tmpfs(dev)
    names = ("null", "zero", "full", "random", "urandom", "tty", "fd", "stdin", "stdout", "stderr")
    call("cp", "-a", *(f"/dev/{name}" for name in names), dev)
    (dev / "char").mkdir()  # nvidia-modprobe links each node from here.
    (dev / "shm").mkdir()
    (dev / "shm").chmod(0o1777)
    (dev / "kmsg").touch()
    mount("--move", dev, "/dev")
    dev.rmdir()


def show_modules(version: str) -> None:
    """Or NVIDIA's programs would try to load them. The rest of /sys becomes read-only."""
    mount("-o", "remount,bind,ro", "/sys")
    machine.mount_tmpfs("/sys/module")
    for name in ("nvidia", "nvidia_uvm", "nvidia_modeset"):
        folder = Path("/sys/module", name)
        folder.mkdir()
        (folder / "initstate").write_text("live\n")
        (folder / "version").write_text(f"{version}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--suite", choices=PACKAGES, default="trixie", help="where the driver is from"
    )
    running = argparse.ArgumentParser(add_help=False, parents=[common])
    running.add_argument("--gpus", type=int, choices=range(1, 9), default=4, metavar="1-8")
    running.add_argument("--keep-network", action="store_true", help="share the caller's network")
    running.add_argument("command", nargs="+")
    actions = parser.add_subparsers(dest="action", required=True, metavar="{install,run,test}")
    actions.add_parser("install", parents=[common], help="fill the cache; print what is in it")
    actions.add_parser("run", parents=[running], help="run a command on a machine with GPUs")
    actions.add_parser("test", parents=[running], help="the same, or skip where that cannot be")
    actions.add_parser("inside", parents=[running])
    args = parser.parse_args()
    try:
        if args.action == "install":
            print(*install(args.suite), sep="\n")
        elif args.action == "inside":
            inside(args)
        else:
            run(args)
    except Failure as failure:
        print(f"driver rig: {failure}", file=sys.stderr)
        sys.exit(OWN_FAILURE)


if __name__ == "__main__":
    main()
