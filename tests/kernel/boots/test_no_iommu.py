"""`--gpus 2 --no-iommu`: a node that can serve only containers."""

from tests.support.passthrough import refusal, start, vm_claim


def test_containers_are_served_and_the_log_says_why_vms_are_not(sandbox):
    start(sandbox, ["gpu-0", "gpu-1"])
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    assert "PassthroughOff" in sandbox.log and "there is no IOMMU" in sandbox.log


def test_no_gpu_is_switched(machine, sandbox):
    sandbox.environment["PASSTHROUGH"] = "on-demand"
    start(sandbox, ["gpu-0", "gpu-1"])
    assert not any("passthroughCapable" in device for device in sandbox.devices().values())
    assert "there is no IOMMU" in refusal(sandbox, vm_claim(sandbox, "gpu-1"))
    assert machine.new_events() == []
