"""What only the real library and programs can show."""

import re
from pathlib import Path

from plugin.sim.node import DRIVER_ROOT
from tests.rigs.driver import machine
from tests.support.health import wait_for_xids
from tests.support.nvml_contract import nvidia_smi


def mig_uuids(sandbox):
    return {device["uuid"] for device in sandbox.devices().values() if device["type"] == "mig"}


def watch(gpus, device):
    """The process id of the worker that listens to the first GPU."""
    gpus.sandbox.prepare(gpus.sandbox.allocate("job", device))
    gpus.sandbox.wait_for(lambda: gpus.listeners(gpus.addresses[0]), "a watcher")
    return next(entry.pid for entry in machine.log() if entry.action == "listen")


def test_an_instance_that_is_replaced_beside_a_running_one_gets_its_new_uuid(make_gpus):
    """A running NVML goes on giving the old one."""
    gpus = make_gpus(1)
    sandbox = gpus.sandbox

    def wait_for_instances():
        listed = set(re.findall(r"MIG-[\w-]+", nvidia_smi("-L")))
        sandbox.wait_for(lambda: mig_uuids(sandbox) == listed, f"the instances {listed}")
        return listed

    nvidia_smi("-mig", "1")
    nvidia_smi("mig", "-cgi", "3g.40gb:4,1g.10gb:0", "-C")
    sandbox.start("--idle-check-interval=0.2")
    before = wait_for_instances()
    watch(gpus, "gpu-0-mig-3g40gb-9-4")
    for _ in range(2):
        nvidia_smi("mig", "-gi", "7", "-dci")
        nvidia_smi("mig", "-gi", "7", "-cci")
        after = wait_for_instances()
        assert len(after - before) == 1
        before = after


def test_a_watcher_gives_back_the_memory_that_nvml_clears_and_still_hears_xids(make_gpus):
    gpus = make_gpus(1)
    gpus.start()
    worker = Path(f"/proc/{watch(gpus, 'gpu-0')}")

    def private_mib():
        rollup = (worker / "smaps_rollup").read_text()
        return int(re.search(r"Private_Dirty: +(\d+)", rollup)[1]) / 1024

    gpus.sandbox.wait_for(lambda: private_mib() < 10, "less than NVML's own 14 MiB")
    gpus.send_xid(gpus.addresses[0], 120)
    wait_for_xids(gpus.sandbox, {"gpu-0": 120})


def test_a_watcher_sees_one_gpu_and_pins_no_mount_of_the_hosts(make_gpus):
    gpus = make_gpus(2)
    machine.mount("--make-shared", gpus.node.root)
    machine.mount_tmpfs(volume := gpus.node.root / "volume")
    gpus.start()
    worker = Path(f"/proc/{watch(gpus, 'gpu-0')}")

    assert [node.name for node in worker.glob("root/dev/nvidia[0-9]")] == ["nvidia0"]
    assert f" {volume} " in (worker / "mountinfo").read_text()
    machine.call("umount", "-n", volume)
    assert f" {volume} " not in (worker / "mountinfo").read_text()


def test_a_gpu_that_is_lost_while_it_runs_is_withdrawn(make_gpus):
    gpus = make_gpus(2)
    machine.put(1, "persistence", 1)
    gpus.start("--idle-check-interval=0.2")
    machine.put(1, "lost")
    wait_for_xids(gpus.sandbox, {"gpu-1": None})
    machine.put(1, "lost", None)
    wait_for_xids(gpus.sandbox, {})


def test_nvidia_modprobe_makes_the_device_files_that_a_boot_has_not(make_gpus):
    gpus = make_gpus(2)
    sandbox, missing = gpus.sandbox, {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia1"}
    for path in missing:
        Path(path).unlink()
    # The rig's own root is the host here, since a chroot needs a C library.
    sandbox.environment |= {
        "HOST_ROOT": "/",
        "HOST_PREFIX": "/",
        "NVIDIA_DEV_ROOT": "/",
        "PATH": f"{DRIVER_ROOT}/usr/bin:/usr/sbin:/usr/bin",
    }
    gpus.start()
    container = sandbox.prepare(sandbox.allocate("job", "gpu-1"))
    assert missing <= container.nodes.keys()
    assert all(Path(path).is_char_device() for path in missing)
