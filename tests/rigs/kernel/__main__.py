"""Run a command on a real Linux kernel with an IOMMU, vfio-pci and stand-in GPUs.

The guest is emulated by QEMU (no KVM, no network) and sees this machine's root
file system through a throw-away overlay.  See README.md.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from .image import DEFAULT_KERNEL, install
from .machine import GPU_PCI_ID, run
from .prerequisites import unmet_prerequisite
from .shell import EXIT_VM_ERROR, Failure, say

MAX_GPUS = 16


def indexes(text):
    return [int(item) for item in text.split(",")]


def parse_args():
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}", description=__doc__.splitlines()[0]
    )
    commands = parser.add_subparsers(dest="action", required=True, metavar="COMMAND")

    image = argparse.ArgumentParser(add_help=False)
    option = image.add_argument
    option("--kernel", default=DEFAULT_KERNEL, metavar="NAME",
           help="6.12 (default), 6.1, or as in the package linux-headers-NAME-amd64")  # fmt: skip
    option("--iommufd", action="store_true", help="provide /dev/iommu and /dev/vfio/devices")

    guest = argparse.ArgumentParser(add_help=False, parents=[image])
    option = guest.add_argument
    option("--gpus", type=int, default=4, metavar="N", help="number of GPUs (default 4)")
    option("--prebound", type=indexes, default=[], metavar="I,J",
           help="GPUs put on vfio-pci through driver_override before nvidia loads")  # fmt: skip
    option("--vfio-ids", action="store_true", help=f"boot with vfio-pci.ids={GPU_PCI_ID}")
    option("--audio", type=indexes, default=[], metavar="I,J",
           help="GPUs with an audio function in their IOMMU group")  # fmt: skip
    option("--no-iommu", action="store_true", help="leave the IOMMU out")
    option("--writable", type=lambda text: Path(text).resolve(), metavar="DIR",
           help="a directory where the guest's writes reach this machine")  # fmt: skip
    option(
        "--timeout", type=float, default=300, metavar="SECONDS", help="boot included (default 300)"
    )
    option("command", nargs="+", metavar="COMMAND", help="put -- in front of it")

    commands.add_parser("install", parents=[image], help="build the image, unless it is cached")
    commands.add_parser("run", parents=[guest], help="`install`, then run a command in a guest")
    commands.add_parser("test", parents=[guest], help="`run`, or skip if this machine cannot")
    args = parser.parse_args()
    if args.iommufd and not args.kernel.startswith(DEFAULT_KERNEL):
        parser.error(f"--iommufd needs a {DEFAULT_KERNEL} kernel")
    return args


def check_guest(args):
    if not 0 <= args.gpus <= MAX_GPUS:
        raise Failure(f"--gpus must be between 0 and {MAX_GPUS}")
    for gpu in args.prebound + args.audio:
        if not 0 <= gpu < args.gpus:
            raise Failure(f"there is no GPU {gpu}: indexes start at 0 and --gpus is {args.gpus}")
    if args.writable and not args.writable.is_dir():
        raise Failure(f"--writable: {args.writable} is not a directory")


def main(args):
    if advice := unmet_prerequisite():
        reason = f"this machine cannot run the test kernel: {advice}"
        if args.action != "test" or os.environ.get("CI") == "true":
            raise Failure(reason)
        say(f"skipped, because {reason}")
        return 0
    if args.action == "install":
        say(f"ready: {install(args.kernel, args.iommufd)}")
        return 0
    check_guest(args)
    return run(args, install(args.kernel, args.iommufd))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    try:
        sys.exit(main(parse_args()))
    except (Failure, OSError) as failure:
        say(failure)
        sys.exit(EXIT_VM_ERROR)
