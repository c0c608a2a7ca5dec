"""Rebinds that hang or are cut short, on a real kernel and on the simulated one."""

import signal

import grpc
import pytest

from tests.support.passthrough import (
    DEVICES,
    HANG_SECONDS,
    ON_VFIO,
    Contract,
    refusal,
    restart,
    start,
    vm_claim,
    wait_until_restored,
)

WRITES_PER_FUNCTION = 3  # driver_override, unbind and bind.


class HangContract(Contract):
    @pytest.fixture(autouse=True)
    def impatient(self, sandbox):
        sandbox.environment["REBIND_TIMEOUT"] = HANG_SECONDS

    def test_case_5_a_hung_unbind_costs_that_gpu_alone(self, machine, sandbox, writes):
        gpu = machine.gpus[0]
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-0")

        machine.inject("block_remove", gpu)
        error = refusal(sandbox, claim)
        assert f"gpu-0 ({gpu})" in error and "has not returned" in error
        self.check_life_goes_on(machine, sandbox, writes, claim)

        machine.inject("block_remove")
        wait_until_restored(machine, sandbox, before)
        assert sandbox.prepare(claim).nodes.keys() == {machine.group_node(gpu)}

    def test_case_5_a_hung_bind_costs_that_gpu_alone(self, machine, sandbox, writes):
        gpu = machine.gpus[0]
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-0")
        sandbox.prepare(claim)

        machine.inject("block_probe", gpu)
        sandbox.unprepare(claim)  # The pod can finish. The undo stays with the GPU.
        assert machine.driver(gpu) == "nvidia"  # Which is not true yet.
        job = sandbox.allocate("next", "gpu-0")
        self.check_life_goes_on(machine, sandbox, writes, job)

        machine.inject("block_probe")
        wait_until_restored(machine, sandbox, before)
        assert machine.nvidia_node(gpu) in sandbox.prepare(job).nodes

    def test_the_other_gpus_of_a_hung_claim_go_back_at_once(self, machine, sandbox):
        _, sound, stuck, _ = machine.gpus
        before = machine.bindings()
        start(sandbox)

        machine.inject("block_remove", stuck)
        assert f"gpu-2 ({stuck})" in refusal(sandbox, vm_claim(sandbox, "gpu-1", "gpu-2"))
        assert machine.binding(sound) == before[sound]

        machine.inject("block_remove")
        wait_until_restored(machine, sandbox, before)

    @staticmethod
    def check_life_goes_on(machine, sandbox, writes, claim):
        """While gpu-0 hangs, under this daemon and under a successor. `claim` wants that GPU."""
        gpu, others = machine.gpus[0], DEVICES - {"gpu-0"}
        written = writes.started(gpu)
        job, vm = sandbox.allocate("job", "gpu-1"), vm_claim(sandbox, "gpu-2", name="other-vm")

        def check():
            sandbox.wait_for_devices(*others)
            error = refusal(sandbox, claim, timeout=6)
            assert f"gpu-0 ({gpu})" in error and "has not returned" in error
            assert sandbox.kubelet.register()
            assert "/dev/nvidia1" in sandbox.prepare(job).nodes
            assert sandbox.prepare(vm).nodes.keys() == {machine.group_node(machine.gpus[2])}
            for each in (claim, job, vm):
                sandbox.unprepare(each)
            assert writes.started(gpu) == written and machine.blocked == 1

        check()
        restart(sandbox, others)
        check()


class CrashContract(Contract):
    position = 0
    """That of the GPU. The first has an audio function."""

    @pytest.mark.parametrize("during", ["prepare", "unprepare"])
    def test_the_daemon_can_be_killed_at_any_write(self, machine, sandbox, writes, during):
        """A retry and an unprepare follow in turn. test_crashes has each after every step."""
        gpu = machine.gpus[self.position]
        functions = [gpu] if self.position else [gpu, machine.audio]
        before = machine.bindings()
        start(sandbox)
        for nth in range(1, WRITES_PER_FUNCTION * len(functions) + 1):
            claim = vm_claim(sandbox, f"gpu-{self.position}", name=f"killed-at-{nth}")
            if during == "unprepare":
                sandbox.prepare(claim)
            writes.kill_daemon_after(nth)
            with pytest.raises(grpc.RpcError):
                getattr(sandbox, during)(claim)
            sandbox.stop(signal.SIGKILL)

            sandbox.start()
            if nth % 2:
                assert sandbox.prepare(claim).nodes.keys() == {machine.group_node(gpu)}
                assert machine.bindings() == before | dict.fromkeys(functions, ON_VFIO)
                assert machine.is_viable(gpu)
            sandbox.unprepare(claim)
            wait_until_restored(machine, sandbox, before)
