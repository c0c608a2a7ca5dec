"""SIGKILL at each step that changes something, for every kind of claim.

With ALL_CRASHES=1 every step is tried, once before a retry and once before an unprepare.
Otherwise a few are, spread evenly, before each in turn.
"""

import itertools
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from tests.support.dividing import hardware
from tests.support.handover import Handover
from tests.support.health import alter
from tests.support.kinds import KINDS, Scene
from tests.support.steps import Steps
from tests.support.traces import leftovers

ALL = os.environ.get("ALL_CRASHES") == "1"


def chosen(steps, share, calls):
    """Their numbers, from 1, each with the call that is to follow the kill."""
    spread = {len(steps) * (2 * n + 1) // (2 * share) + 1 for n in range(share)}
    numbers = [nth for nth in range(1, len(steps) + 1) if ALL or nth in spread]
    return [(nth, next(calls)) for nth in numbers for _ in range(2 if ALL else 1)]


class Crashes:
    def __init__(self, build, kind):
        """A run with no kill finds the steps, and the states that every other run must reach."""
        self.scene = scene = Scene(build, kind)
        self.sandbox = sandbox = scene.sandbox
        self.steps = Steps(sandbox)
        self.kills = Counter()
        sandbox.environment["RESCAN_INTERVAL"] = "0.5"
        scene.start()
        scene.wait_until_offered()
        if kind == "shared":
            sandbox.prepare(scene.allocate(kind, "first-user"))
        self.claim = scene.allocate(kind)
        self.monitor = sandbox.allocate("monitor", scene.device(kind), admin=True)
        self.idle = scene.state()
        self.steps_of = {}
        for _ in range(2):  # The first also makes folders that stay.
            self.await_nvml()
            self.steps.kill_at(0)
            self.container = sandbox.prepare(self.claim)
            self.steps_of["prepare"], self.prepared = self.steps.taken(), scene.state()
            self.steps.kill_at(0)
            sandbox.unprepare(self.claim)
            self.steps_of["unprepare"] = self.steps.taken()
            scene.wait_for_state(self.idle)

    def await_nvml(self):
        """Until it has answered, a prepare starts over and over, which would add to the count."""
        self.sandbox.prepare(self.monitor)
        self.sandbox.unprepare(self.monitor)

    def kill_during(self, call, nth):
        """Background work moves the count a little, so the call may end first."""
        self.await_nvml()
        if call == "unprepare":
            self.insist("prepare")
        self.steps.kill_at(nth)
        with suppress(grpc.RpcError):
            self.insist(call)
        self._stop(call, nth)

    def recover(self, nth):
        """Start a daemon, and kill it at that step or else once it has recovered."""
        self.steps.kill_at(nth)
        self.sandbox.process = daemon = self.sandbox.launch(*self.scene.flags)

        def has_recovered():
            return self.sandbox.kubelet.register() and all(
                change.get("claims") for change in self.scene.changes()
            )

        try:
            self.sandbox.wait_for(has_recovered, "recovery")
        except PluginError:
            if daemon.poll() is None:
                raise
        return self._stop("recovery", nth)

    def _stop(self, phase, nth):
        assert self.sandbox.stop(signal.SIGKILL) == -signal.SIGKILL
        taken = self.steps.taken()
        self.kills[phase] += 0 < nth == len(taken)
        print(f"killed in {phase} at step {nth}: {taken[-1:]}")
        self.steps.kill_at(0)
        return taken

    def insist(self, call):
        """A program that the dead daemon started may still have the GPU; the kubelet retries."""

        def attempt():
            try:
                return [getattr(self.sandbox, call)(self.claim)]
            except PluginError as error:
                if "has not returned" not in str(error):
                    raise

        return self.sandbox.wait_for(attempt, call)[0]

    def restart_and(self, call):
        self.scene.start()
        if call == "prepare":
            assert self.insist("prepare") == self.container
            self.scene.wait_for_state(self.prepared)
        self.sandbox.unprepare(self.claim)
        self.scene.wait_for_state(self.idle)
        self.scene.wait_until_offered()


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_any_step_ends_right(build, kind):
    crashes, calls = Crashes(build, kind), itertools.cycle(["prepare", "unprepare"])
    for call, steps in crashes.steps_of.items():
        for nth, then in chosen(steps, 2, calls):
            crashes.kill_during(call, nth)
            crashes.restart_and(then)

    # Recovery has most to do if the hardware is changed, and the claim's record is about to.
    for call, steps in crashes.steps_of.items():
        first = max(nth for nth, step in enumerate(steps, 1) if "/claims/" in step)
        crashes.kill_during(call, first)
        recovery = crashes.recover(0)
        crashes.restart_and(next(calls))
        for nth, then in chosen(recovery, 1, calls):
            crashes.kill_during(call, first)
            crashes.recover(nth)
            crashes.restart_and(then)

    print(f"kills for {kind}: {crashes.kills}")
    assert all(crashes.kills[phase] for phase in ("prepare", "unprepare", "recovery"))


@pytest.mark.parametrize("phase", ["adoption", "unprepare"])
def test_a_kill_at_any_step_of_an_adopted_claim_ends_right(build, phase):
    flag = "--feature-gates=DynamicMIG=true"

    def kill_at(nth, then):
        """On a new node each time, since a claim is adopted only once."""
        old = Handover(*build(h100s(1)))
        sandbox, steps = old.sandbox, Steps(old.sandbox)
        old.add("part", *old.divide(0, 0))
        old.write()
        steps.kill_at(nth if phase == "adoption" else 0)
        sandbox.process = daemon = sandbox.launch(flag)
        sandbox.wait_for(
            lambda: daemon.poll() or (old.specs(".json") and sandbox.kubelet.register()), "its spec"
        )
        if phase == "unprepare":
            steps.kill_at(nth)
            with suppress(grpc.RpcError):
                old.end("part")
        sandbox.stop(signal.SIGKILL)
        taken = steps.taken()
        steps.kill_at(0)

        sandbox.start(flag)
        if then == "prepare":
            assert "/dev/nvidia0" in sandbox.prepare(old.ref("part")).nodes
            assert len(old.hardware(0).instances) == 1
        old.end("part")
        sandbox.wait_for(lambda: not old.hardware(0).mig_enabled, "the undo")
        sandbox.wait_for(lambda: not leftovers(sandbox), "the claim's files to go")
        assert old.hardware(0).instances == []
        sandbox.stop()
        return taken

    plan = chosen(kill_at(0, "prepare"), 2, itertools.cycle(["prepare", "unprepare"]))
    assert sum(len(kill_at(nth, then)) == nth for nth, then in plan), "no kill came at its step"


def test_a_kill_inside_an_nvml_call_leaves_no_half_of_a_partition(build):
    crashes = Crashes(build, "dynamic-mig")
    node, sandbox = crashes.scene.node, crashes.sandbox
    for call, function, then in (
        ("prepare", "nvmlGpuInstanceCreateComputeInstance", "unprepare"),
        ("unprepare", "nvmlGpuInstanceDestroy", "prepare"),
    ):
        if call == "unprepare":
            sandbox.prepare(crashes.claim)
        alter(node, node.addresses[0], faults={function: "hang"})
        with ThreadPoolExecutor() as pool:
            pool.submit(getattr(sandbox, call), crashes.claim)
            sandbox.wait_for(
                lambda: [i.compute_slices for i in hardware(node).instances] == [0], "half of it"
            )
            sandbox.stop(signal.SIGKILL)
        alter(node, node.addresses[0], faults={})
        crashes.restart_and(then)
