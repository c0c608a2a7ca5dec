"""Boots the guest under QEMU, hands it a command and relays what that prints."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .shell import EXIT_TIMEOUT, EXIT_VM_ERROR, say

FORWARDED_ENV = re.compile(r"PATH|HOME|LANG|LC_\w+|CI|VIRTUAL_ENV|PYTHON\w+|PYTEST_\w+")

GPU_PCI_ID = "10de:2330"  # as set by guest/gpu_identity.c
SECOND_ROOT_BUS = 0x80


def gpu_topology(count, with_audio):
    """Return QEMU options and PCI addresses; the GPUs are split over two PCIe roots."""
    options = ["-device", f"pxb-pcie,id=pcie.1,bus=pcie.0,bus_nr={SECOND_ROOT_BUS},numa_node=1"]
    addresses = []
    on_first_root = (count + 1) // 2
    for gpu in range(count):
        root, slot = divmod(gpu, on_first_root)
        addresses.append(f"0000:{root * SECOND_ROOT_BUS + slot + 1:02x}:00.0")
        port = f"pcie-root-port,id=port{gpu},bus=pcie.{root},addr={0x8 + slot:#x},chassis={gpu + 1}"
        options += ["-device", f"{port},hotplug=off,io-reserve=0"]
        if gpu in with_audio:
            options += ["-device", f"edu,bus=port{gpu},addr=0.0,multifunction=on"]
            options += ["-device", f"edu,bus=port{gpu},addr=0.1"]
        else:
            options += ["-device", f"edu,bus=port{gpu},addr=0.0"]
    return options, addresses


def share(tag, path, *flags):
    path = str(path).replace(",", ",,")
    fsdev = ",".join([f"local,id={tag},path={path},security_model=none,multidevs=remap", *flags])
    return ["-fsdev", fsdev, "-device", f"virtio-9p-pci,bus=pcie.0,fsdev={tag},mount_tag={tag}"]


def qemu_command(args, image, control, gpu_options):
    cmdline = "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests"
    cmdline += " numa_balancing=disable norandmaps init_on_alloc=0"  # They are costly to emulate.
    if not args.no_iommu:
        cmdline += " intel_iommu=on"
    if args.vfio_ids:
        cmdline += f" vfio-pci.ids={GPU_PCI_ID}"

    argv = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"]
    argv += ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]
    argv += ["-accel", "tcg", "-machine", "q35,sata=off,smbus=off,i8042=off"]
    # With two, QEMU before 8.1 can run code that the kernel has since patched, and that panics.
    argv += ["-cpu", "Nehalem", "-smp", "1", "-m", "2G"]
    for node in (0, 1):
        argv += ["-object", f"memory-backend-ram,id=ram{node},size=1G"]
        argv += ["-numa", f"node,nodeid={node},memdev=ram{node}" + ("" if node else ",cpus=0")]
    if not args.no_iommu:
        argv += ["-device", "intel-iommu,intremap=on"]
    argv += ["-kernel", image / "vmlinux", "-initrd", image / "initramfs", "-append", cmdline]
    argv += ["-serial", f"file:{control}/console"]
    argv += gpu_options + share("root", "/", "readonly=on") + share("control", control)
    if args.writable:
        argv += share("writable", args.writable)
    return argv


def write_job(args, control, addresses):
    """Write the two files that guest/init reads."""
    settings = {
        "PREBOUND": " ".join(addresses[gpu] for gpu in args.prebound),
        "VFIO_IDS": "y" if args.vfio_ids else "",
        "WRITABLE": str(args.writable or ""),
    }
    (control / "settings").write_text(
        "".join(f"{k}={shlex.quote(v)}\n" for k, v in settings.items())
    )

    env = {name: value for name, value in os.environ.items() if FORWARDED_ENV.fullmatch(name)}
    env["VFIO_VM_GPUS"] = " ".join(addresses)
    exports = shlex.join(f"{name}={value}" for name, value in env.items())
    (control / "job").write_text(
        f"cd {shlex.quote(os.getcwd())} || exit {EXIT_VM_ERROR}\n"
        f"export {exports}\n"
        f"exec {shlex.join(args.command)}\n"
    )


def supervise(qemu, control, timeout):
    """Relay the guest's output until it reports an exit status, dies or runs out of time."""
    deadline = time.monotonic() + timeout
    status = control / "status"
    with open(control / "stdout", "rb") as out, open(control / "stderr", "rb") as err:
        while True:
            died, finished = qemu.poll() is not None, status.exists()
            for source, sink in ((out, sys.stdout.buffer), (err, sys.stderr.buffer)):
                sink.write(source.read())
                sink.flush()
            if finished:
                return int(status.read_text())
            if died or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    say("the guest stopped early" if died else f"timed out after {timeout:g} s")
    console = (control / "console").read_text(errors="replace").splitlines()
    for line in console[-40:]:
        say(f"console: {line}")
    return EXIT_VM_ERROR if died else EXIT_TIMEOUT


def run(args, image):
    """Boot a guest, and return the exit status of the command in it."""
    gpu_options, addresses = gpu_topology(args.gpus, args.audio)
    with tempfile.TemporaryDirectory(prefix="vfio-vm-") as directory:
        control = Path(directory)
        for name in ("stdout", "stderr", "console"):
            (control / name).touch()
        write_job(args, control, addresses)
        qemu = subprocess.Popen(
            qemu_command(args, image, control, gpu_options), stdin=subprocess.DEVNULL
        )
        try:
            return supervise(qemu, control, args.timeout)
        finally:
            # No orderly shutdown: it would wait for any device lock a test left held.
            qemu.kill()
            qemu.wait()
