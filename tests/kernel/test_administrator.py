"""Neither we nor an administrator at work on the same node may be what hangs the other."""

import subprocess

from tests.kernel.guest import modprobe
from tests.support.passthrough import DEVICES, Contract, restart, start, vm_claim


def begin_unbind(address):
    """In a process of its own, since it may never return."""
    return subprocess.Popen(["sh", "-c", f"echo {address} >/sys/bus/pci/drivers/nvidia/unbind"])


class TestIdleGpus(Contract):
    def test_a_hung_nvml_call_holds_its_gpu_only_until_it_times_out(self, machine, sandbox):
        """This also shows that the simulated NVML is able to hang an unbind."""
        sandbox.environment["NVML_TIMEOUT"] = "10"
        gpu = machine.gpus[1]
        with machine.nvml_hanging(gpu) as has_been_opened:
            sandbox.start()
            sandbox.wait_for(has_been_opened, "NVML to open the GPU")
            unbind = begin_unbind(gpu)
            sandbox.wait_for(lambda: machine.blocked, "the unbind to wait for NVML")
            assert unbind.wait(sandbox.patience) == 0

    def test_they_can_be_unbound_and_their_module_unloaded(self, machine, sandbox):
        sandbox.fork_workers = False
        start(sandbox)
        job = sandbox.allocate("job", "gpu-1")
        sandbox.prepare(job)
        sandbox.unprepare(job)

        assert begin_unbind(machine.gpus[1]).wait(sandbox.patience) == 0
        sandbox.wait_for_devices(*DEVICES - {"gpu-1"})
        modprobe("--remove", "nvidia")
        sandbox.wait_for_devices("gpu-vfio-3")
        modprobe("nvidia")
        sandbox.wait_for_devices(*DEVICES)

    def test_udev_events_alone_bring_the_news_of_a_rebind(self, machine, sandbox):
        sandbox.environment["RESCAN_INTERVAL"] = "3600"
        start(sandbox)
        machine.rebind(machine.gpus[1], "vfio-pci")
        sandbox.wait_for_devices("gpu-vfio-1", *DEVICES - {"gpu-1"})
        machine.rebind(machine.gpus[1], "nvidia")
        sandbox.wait_for_devices(*DEVICES)


class TestHangs(Contract):
    def test_someone_elses_hung_unbind_costs_that_gpu_alone(self, machine, sandbox, writes):
        """On Linux 6.1, any read of that GPU's uevent or driver_override would hang too."""
        gpu, others = machine.gpus[1], DEVICES - {"gpu-1"}
        start(sandbox)
        with machine.holding("/dev/nvidia1", "trainer"):
            unbind = begin_unbind(gpu)
            sandbox.wait_for(lambda: machine.blocked, "the unbind to hang")
            sandbox.wait_for_devices(*others)
            restart(sandbox, others)
            assert sandbox.prepare(vm_claim(sandbox, "gpu-2")).nodes
        assert unbind.wait(sandbox.patience) == 0

        machine.rebind(gpu, "nvidia")
        sandbox.wait_for_devices(*DEVICES)
        assert writes.started(gpu) == []
