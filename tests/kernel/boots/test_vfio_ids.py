"""`--gpus 8 --vfio-ids`: every GPU is on vfio-pci from boot, and the kernel has no iommufd."""

from contextlib import ExitStack

from tests.support.machine import Binding
from tests.support.passthrough import restart, start, vm_claim
from tests.support.writes import Writes

DEVICES = [f"gpu-vfio-{number}" for number in range(8)]


def test_case_8_a_restart_with_no_nvml_disturbs_no_vm(machine, sandbox):
    sandbox.environment["NVIDIA_DRIVER_ROOT"] = "/run/nvidia/driver"  # Where there is none.
    writes = Writes(sandbox)
    start(sandbox, DEVICES)
    published = sandbox.devices()
    claims = {machine.gpus[n]: vm_claim(sandbox, DEVICES[n], name=f"vm-{n}") for n in (1, 4, 7)}

    with ExitStack() as vms:
        for gpu, claim in claims.items():
            assert sandbox.prepare(claim).nodes.keys() == {machine.group_node(gpu)}
            vms.enter_context(machine.running_vm(gpu))
        restart(sandbox, DEVICES)
        assert sandbox.devices() == published
    for claim in claims.values():
        sandbox.unprepare(claim)

    assert "DriverMissing" not in sandbox.log
    assert machine.new_events() == writes.started() == []
    assert set(machine.bindings().values()) == {Binding("vfio-pci", override=None)}


def test_case_9_without_iommufd_a_vm_gets_its_group(machine, sandbox):
    start(sandbox, DEVICES)
    assert sandbox.devices()["gpu-vfio-0"]["iommuFDEnabled"] is False
    claim = vm_claim(sandbox, "gpu-vfio-0", backendPolicy="PreferIommuFD", enableAPIDevice=True)
    nodes = sandbox.prepare(claim).nodes
    assert nodes.keys() == {machine.group_node(machine.gpus[0]), "/dev/vfio/vfio"}
