"""A host's `/` for a plugin to look at: the rig's driver, beside the simulator's sysfs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plugin.sim.node import SimNode, h100s
from tests.rigs.driver import machine
from tests.rigs.kernel.shell import call


@contextmanager
def real_driver_host(gpus: int) -> Iterator[SimNode]:
    """Boots the rig's machine afresh. The driver is where the GPU Operator puts it."""
    machine.boot(gpus)
    root = Path(tempfile.mkdtemp(dir="/run"))
    machine.mount_tmpfs(root)
    try:
        node = SimNode.build(root, h100s(gpus), driver_version=None)
        assert node.addresses == list(machine.ADDRESSES[:gpus])
        node.load_driver(machine.driver_version())
        shutil.rmtree(root / "proc/driver")
        for name in ("driver", "devices"):
            (root / "proc" / name).unlink(missing_ok=True)
            (root / "proc" / name).symlink_to(f"/proc/{name}")
        for name in ("usr", "dev"):
            machine.mount("--mkdir", "--bind", machine.DRIVER_ROOT / name, node.driver_root / name)
        with _as_sysfs(node.kernel.sys):
            yield node
    finally:
        call("umount", "-n", "--lazy", root)
        root.rmdir()


@contextmanager
def _as_sysfs(folder: Path) -> Iterator[None]:
    """NVML looks in /sys for a GPU's PCI address."""
    for name in ("module", "devices/system"):
        machine.mount("--mkdir", "--rbind", f"/sys/{name}", folder / name)
    machine.mount("--rbind", folder, "/sys")
    try:
        yield
    finally:
        call("umount", "-n", "--lazy", "/sys")
