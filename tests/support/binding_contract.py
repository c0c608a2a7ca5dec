"""When the daemon moves a GPU and when it must not, on a real kernel and on the simulated one."""

import signal

import pytest

from tests.support.machine import Binding
from tests.support.passthrough import (
    DEVICES,
    ON_VFIO,
    Contract,
    refusal,
    restart,
    start,
    vm_claim,
    wait_until_restored,
)
from tests.support.traces import leftovers


def addresses(sandbox):
    return {name: d["resource.kubernetes.io/pciBusID"] for name, d in sandbox.devices().items()}


def moves(*functions):
    """The kernel's events when these change drivers, one after the other."""
    return [f"{action} {function}" for function in functions for action in ("unbind", "bind")]


class PreboundContract(Contract):
    @pytest.mark.parametrize("mode", ["prebound", "on-demand"])
    def test_case_1_a_prebound_gpu_is_never_written_to(self, machine, sandbox, writes, mode):
        sandbox.environment["PASSTHROUGH"] = mode
        gpu = machine.gpus[3]
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-vfio-3")
        container = sandbox.prepare(claim)
        assert container.nodes.keys() == {machine.group_node(gpu)}
        assert machine.is_viable(gpu)

        with machine.running_vm(gpu):
            for ending in (signal.SIGTERM, signal.SIGKILL):
                restart(sandbox, by=ending)
                assert sandbox.prepare(claim) == container
        sandbox.unprepare(claim)
        restart(sandbox)

        assert machine.new_events() == writes.started() == leftovers(sandbox) == []
        assert machine.binding(gpu) == ON_VFIO

    def test_case_2_an_administrators_rebinds_change_no_other_name(self, machine, sandbox, writes):
        sandbox.environment["PASSTHROUGH"] = "prebound"
        if machine.sends_uevents:
            sandbox.environment["RESCAN_INTERVAL"] = "3600"
        first, second, third, fourth = machine.gpus
        start(sandbox)

        def expect(names):
            names |= {"gpu-2": third, "gpu-vfio-3": fourth}
            sandbox.wait_for(lambda: addresses(sandbox) == names, f"the devices {names}")

        machine.rebind(second, "vfio-pci")
        expect({"gpu-0": first, "gpu-vfio-1": second})
        machine.rebind(first, None)
        expect({"gpu-vfio-1": second})
        machine.rebind(second, "nvidia")
        expect({"gpu-1": second})
        machine.rebind(first, "nvidia")
        expect({"gpu-0": first, "gpu-1": second})

        assert machine.nvidia_node(second) == "/dev/nvidia0"  # The two have swapped minors.
        assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-1")).nodes
        assert writes.started() == []

    def test_a_device_that_has_left_vfio_is_refused(self, machine, sandbox, writes):
        gpu = machine.gpus[3]
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-vfio-3")
        machine.rebind(gpu, "nvidia")
        sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2", "gpu-3")

        error = refusal(sandbox, claim, timeout=6)
        assert f"gpu-vfio-3 ({gpu})" in error and "bound to nvidia" in error
        assert writes.started() == leftovers(sandbox) == []


class OnDemandContract(Contract):
    @pytest.mark.parametrize("override", [None, "nvidia"])
    def test_case_6_the_whole_card_moves_and_comes_back_as_it_was(self, machine, sandbox, override):
        gpu, audio = machine.gpus[0], machine.audio
        machine.set_override(gpu, override)
        before = machine.bindings()
        start(sandbox)
        assert sandbox.devices()["gpu-0"]["passthroughCapable"] is True

        claim = vm_claim(sandbox, "gpu-0", enableAPIDevice=True)
        container = sandbox.prepare(claim)
        assert container.nodes.keys() == {machine.group_node(gpu), "/dev/vfio/vfio"}
        assert machine.bindings() == before | {gpu: ON_VFIO, audio: ON_VFIO}
        assert machine.is_viable(gpu)
        assert machine.new_events() == moves(audio, gpu)

        with machine.running_vm(gpu):
            restart(sandbox)  # It is still gpu-0, and nothing else.
            assert sandbox.prepare(claim) == container
        assert machine.new_events() == []

        sandbox.unprepare(claim)
        assert machine.bindings() == before
        assert machine.new_events() == moves(gpu, audio)
        assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes

    def test_the_module_is_loaded_when_a_claim_needs_it(self, machine, sandbox):
        machine.rebind(machine.gpus[3], "nvidia")
        machine.unload_vfio()
        start(sandbox, ["gpu-0", "gpu-1", "gpu-2", "gpu-3"])
        assert not machine.has_vfio()

        sandbox.prepare(vm_claim(sandbox, "gpu-1"))
        assert machine.binding(machine.gpus[1]) == ON_VFIO

    def test_case_3_a_holder_is_named_whatever_it_calls_the_device(self, machine, sandbox, writes):
        gpu = machine.gpus[1]
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-1")
        with machine.holding("/dev/nvidia1", "dcgm-exporter") as exporter:
            error = refusal(sandbox, claim, timeout=9)
            assert f"gpu-1 ({gpu})" in error and exporter in error
        with machine.alias("/dev/nvidia1") as alias, machine.holding(alias, "trainer") as trainer:
            assert trainer in refusal(sandbox, claim, timeout=9)
        assert machine.new_events() == writes.started() == leftovers(sandbox) == []

        with machine.holding("/dev/nvidia2", "neighbour"):
            sandbox.prepare(claim)
        assert machine.binding(gpu) == ON_VFIO

    def test_case_2_a_vm_and_a_container_never_share_a_gpu(self, machine, sandbox):
        start(sandbox)
        vm, job = vm_claim(sandbox, "gpu-1"), sandbox.allocate("job", "gpu-1")
        answers = sandbox.kubelet.prepare(vm, job, timeout=45)
        [winner] = (claim for claim in (vm, job) if not answers[claim.uid].error)
        assert machine.driver(machine.gpus[1]) == ("vfio-pci" if winner == vm else "nvidia")

    def test_no_gpu_of_a_claim_moves_while_another_is_held(self, machine, sandbox, writes):
        start(sandbox)
        with machine.holding("/dev/nvidia2", "trainer") as trainer:
            assert trainer in refusal(sandbox, vm_claim(sandbox, "gpu-1", "gpu-2"), timeout=15)
        assert machine.new_events() == writes.started() == []

    def test_when_the_last_gpu_of_a_claim_fails_all_go_back(self, machine, sandbox, writes):
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-1", "gpu-2")
        writes.fail_bind(machine.gpus[2], "vfio-pci")
        error = refusal(sandbox, claim)
        assert f"gpu-2 ({machine.gpus[2]})" in error and "to vfio-pci failed" in error
        assert machine.bindings() == before and leftovers(sandbox) == []

        groups = set(map(machine.group_node, machine.gpus[1:3]))
        assert sandbox.prepare(claim).nodes.keys() == groups

    def test_a_gpu_that_nvidia_rejects_is_withdrawn_until_it_is_taken(self, machine, sandbox):
        _, rejected, other, _ = machine.gpus
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-1", "gpu-2")
        sandbox.prepare(claim)

        machine.inject("fail_probe", rejected)
        sandbox.unprepare(claim)
        assert machine.binding(other) == Binding("nvidia")
        sandbox.wait_for_devices(*DEVICES - {"gpu-1"})

        machine.inject("fail_probe")
        wait_until_restored(machine, sandbox, before)

    def test_unprepare_never_takes_a_gpu_from_a_running_vm(self, machine, sandbox, writes):
        gpu = machine.gpus[0]
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-0")
        sandbox.prepare(claim)
        written = writes.started()

        with machine.running_vm(gpu):
            sandbox.unprepare(claim)
            sandbox.wait_for_devices(*DEVICES - {"gpu-0"})
            assert f"gpu-0 ({gpu})" in refusal(sandbox, sandbox.allocate("job", "gpu-0"), timeout=6)
            assert writes.started() == written
        wait_until_restored(machine, sandbox, before)
