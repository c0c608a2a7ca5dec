"""The newer interface, in which a VM opens a device rather than its group. Needs `--iommufd`."""

from tests.kernel import vfio
from tests.support.passthrough import DEVICES, Contract, start, vm_claim, wait_until_restored


def device_node(machine, address):
    [entry] = machine.device(address).glob("vfio-dev/*")
    return f"/dev/vfio/devices/{entry.name}"


class TestIommufd(Contract):
    def test_a_vm_gets_the_device_that_its_gpu_has_now(self, machine, sandbox):
        other, gpu = machine.gpus[2:]
        start(sandbox)
        assert sandbox.devices()["gpu-vfio-3"]["iommuFDEnabled"] is True
        claim = vm_claim(sandbox, "gpu-vfio-3", backendPolicy="PreferIommuFD")
        former = device_node(machine, gpu)
        assert sandbox.prepare(claim).nodes.keys() == {former}

        for address, driver in ((gpu, None), (other, "vfio-pci"), (gpu, "vfio-pci")):
            machine.rebind(address, driver)
        assert device_node(machine, other) == former
        assert sandbox.prepare(claim).nodes.keys() == {device_node(machine, gpu)}

    def test_a_switched_gpu_stays_until_its_device_is_closed(self, machine, sandbox, writes):
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-0", backendPolicy="PreferIommuFD", enableAPIDevice=True)
        nodes = sandbox.prepare(claim).nodes
        device = device_node(machine, machine.gpus[0])
        assert nodes.keys() == {device, "/dev/iommu"}
        written = writes.started()

        with vfio.device_by_iommufd(device):
            sandbox.unprepare(claim)
            sandbox.wait_for_devices(*DEVICES - {"gpu-0"})
            assert writes.started() == written
        wait_until_restored(machine, sandbox, before)
