"""The daemon as the first process of a PID namespace, which is how a pod runs it."""

import signal

import pytest

from tests.support.passthrough import (
    DEVICES,
    HANG_SECONDS,
    Contract,
    refusal,
    start,
    vm_claim,
    wait_until_restored,
)


@pytest.fixture(autouse=True)
def in_a_namespace(sandbox):
    sandbox.pid_namespace = True


class TestVisibility(Contract):
    def test_the_hosts_proc_shows_holders_outside_the_namespace(self, machine, sandbox):
        start(sandbox)
        with machine.holding("/dev/nvidia1", "dcgm-exporter") as exporter:
            assert exporter in refusal(sandbox, vm_claim(sandbox, "gpu-1"), timeout=9)

    def test_without_it_only_prebound_gpus_are_passed_through(self, machine, sandbox, writes):
        sandbox.own_proc = True
        start(sandbox)
        assert "passthroughCapable" not in sandbox.devices()["gpu-1"]
        assert "host's processes are not visible" in refusal(sandbox, vm_claim(sandbox, "gpu-1"))
        assert sandbox.prepare(vm_claim(sandbox, "gpu-vfio-3", name="prebound")).nodes
        assert machine.new_events() == writes.started() == []


class TestHangs(Contract):
    def test_a_successor_serves_while_the_old_namespace_cannot_end(self, machine, sandbox, writes):
        sandbox.environment["REBIND_TIMEOUT"] = HANG_SECONDS
        gpu = machine.gpus[1]
        before = machine.bindings()
        start(sandbox)
        claim = vm_claim(sandbox, "gpu-1")
        machine.inject("block_remove", gpu)
        assert "has not returned" in refusal(sandbox, claim)
        written = writes.started()

        predecessor = sandbox.process
        predecessor.send_signal(signal.SIGKILL)
        sandbox.wait_for(lambda: not sandbox.kubelet.register(), "the daemon to die")
        start(sandbox, DEVICES - {"gpu-1"})
        assert "has not returned" in refusal(sandbox, claim, timeout=6)
        job = sandbox.allocate("job", "gpu-2")
        assert "/dev/nvidia2" in sandbox.prepare(job).nodes
        sandbox.unprepare(job)
        assert writes.started() == written
        # The limit: a namespace's first process is reaped last, so its runtime sees no exit yet.
        assert predecessor.poll() is None

        machine.inject("block_remove")
        predecessor.wait(sandbox.patience)
        wait_until_restored(machine, sandbox, before)
