"""The steps. None has a precondition, since races decide the state and draws must not follow it."""

import shutil
import threading
import time

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from plugin.sim.driver import install_files
from tests.rigs.model.driver import Driver
from tests.rigs.model.promises import NVIDIA, THEIR_PROFILE, VFIO, Broken
from tests.rigs.model.world import DIVIDED, KINDS, ON_DEMAND, PREBOUND, SHARED
from tests.support.health import alter, nvml_calls
from tests.support.machine import Binding

kinds = st.sampled_from([name for name in KINDS if name != "bystander"])
picks = st.integers(0, 5)
moments = st.sampled_from([0.01, 0.1, 0.3])
_NEEDS_NVML = {ON_DEMAND: "on-demand", DIVIDED: "mig-3g", SHARED: "sliced-share"}
gpus = st.sampled_from(list(_NEEDS_NVML))
_APPLICATION_XID, _RESET_XID, _LOST_XID = 13, 109, 79
_DECK: list[str] = []
_ARGUMENTS: dict[str, st.SearchStrategy] = {}


def step(copies: int = 1, **arguments: st.SearchStrategy):
    def register(method):
        _DECK.extend([method.__name__] * copies)
        _ARGUMENTS[method.__name__] = st.fixed_dictionaries(arguments)
        return method

    return register


class Machine(RuleBasedStateMachine):
    def __init__(self, mutation: str | None = None, patience: float = 90) -> None:
        super().__init__()
        self.driver = driver = Driver(mutation, patience)
        self.node, self.model, self.judge = driver.node, driver.model, driver.judge
        self.addresses = self.node.addresses
        self._deck: list[str] = []

    def teardown(self):
        self.driver.close()

    @initialize(
        first=st.sampled_from(["on-demand", "sliced", "whole"]),
        second=st.sampled_from(["mig-1g", "mig-3g", "sliced-share", "pre-bound"]),
    )
    def begin(self, first, second):
        self.driver.start()
        self.judge.settle()
        self.prepare(first)
        self.prepare(second)

    @rule(data=st.data())
    def deal(self, data):
        """From a deck. Among rules, Hypothesis would spend whole histories on just one or two."""
        self._deck = self._deck or list(_DECK)
        self._deck.remove(name := data.draw(st.sampled_from(tuple(self._deck)), "step"))
        getattr(self, name)(**data.draw(_ARGUMENTS[name], name))

    @invariant()
    def promises_hold(self):
        self.judge.settle()
        if self.model.faults:
            self.driver.serve_bystander()

    def _picked(self, pick):
        return self.model.pods[pick % len(self.model.pods) :][:1] if self.model.pods else []

    def _end_unless_prepared(self, *pods):
        for pod in (pod for pod in pods if not pod.ids):
            self.driver.unprepare(pod)

    @step(3, kind=kinds)
    def prepare(self, kind):
        self.driver.prepare(pod := self.driver.schedule(kind))
        self._end_unless_prepared(pod)

    @step(wipe=st.booleans())
    def prepare_all_again(self, wipe):
        if wipe:
            shutil.rmtree(self.driver.sandbox.cdi_dir, ignore_errors=True)
        for pod in self.model.pods:
            self.driver.prepare(pod)

    @step(2, pick=picks, api_down=st.booleans())
    def unprepare(self, pick, api_down):
        for pod in self._picked(pick):
            self.driver.unprepare(pod, api_down=api_down)

    @step(first=kinds, second=kinds, pick=picks)
    def overlap(self, first, second, pick):
        """Two claims, one of them twice, while a third ends."""
        driver, leaving = self.driver, self._picked(pick)
        for pod in leaving:
            pod.ids = None
        a, b = driver.schedule(first), driver.schedule(second)
        calls = [driver.pool.submit(driver.prepare, pod) for pod in (a, b, a)]
        for pod in leaving:
            driver.unprepare(pod)
        for call in calls:
            call.result()
        self._end_unless_prepared(a, b)

    @step(kind=kinds, after=moments, kill=st.booleans(), retry=st.booleans())
    def interrupt_prepare(self, kind, after, kill, retry):
        """The call times out, or the daemon dies in it."""
        pod = self.driver.schedule(kind)
        if kill:
            call = self.driver.pool.submit(self.driver.try_prepare, pod)
            time.sleep(after)
            self.driver.kill()
            call.result()
            self.driver.start()
        else:
            self.driver.try_prepare(pod, after)
        if retry:
            self.driver.prepare(pod)
        self._end_unless_prepared(pod)

    @step(pick=picks, after=moments)
    def interrupt_unprepare(self, pick, after):
        for pod in self._picked(pick):
            self.driver.try_unprepare(pod, after)
            self.driver.unprepare(pod)

    @step(kind=kinds)
    def arrive_late(self, kind):
        """The API server answers after the kubelet gave up, and calls come for ended claims."""
        driver, api, answer = self.driver, self.driver.sandbox.api, threading.Event()
        pod, usual = driver.schedule(kind), api.intercept
        api.intercept = lambda _method, path: pod.ref.name in path and answer.wait(60)
        driver.try_prepare(pod, 0.1)
        api.intercept = usual
        answer.set()
        driver.unprepare(pod)
        if not driver.try_prepare(pod, 0.3):
            raise Broken(4, f"{pod.ref} was prepared after it had been deleted")
        if error := driver.try_unprepare(self.model.ended[0]):
            raise Broken(6, f"a second unprepare fails: {error}")

    @step()
    def restart(self):
        self.driver.kill()
        self.driver.start()

    @step()
    def reboot(self):
        self.driver.kill()
        self._end_hangs()
        self.driver.administer(self.node.reboot)
        self.model.boot()
        if not self.model.has_driver:
            self._install_driver()
        for pod in self.model.pods:
            pod.ids = None
        self.driver.start()

    @step(pick=st.none() | picks)
    def swap_driver(self, pick):
        """Half a swap: the driver goes, or a new one comes. A pod may end while there is none."""
        model = self.model
        if not model.has_driver:
            self._install_driver()
            return
        self._end_hangs()
        self.judge.settle()
        self.driver.administer(self.node.remove_driver)
        model.has_driver, model.instances, model.faults = False, set(), {}
        for gpu, binding in enumerate(model.bindings):
            if binding.driver == "nvidia":
                model.bindings[gpu] = binding._replace(driver=None)
        for pod in (pod for pod in model.pods if not pod.kind.vm):
            pod.ids = None
        if pick is not None:
            self.unprepare(pick, api_down=False)
            self.judge.settle()
            self._install_driver()

    def _install_driver(self):
        install_files(self.node.driver_root, version := f"580.{len(self.model.ended)}.01")
        self.node.load_driver(version)
        self.model.has_driver = True
        for gpu, binding in enumerate(self.model.bindings):
            if binding.driver is None and gpu != PREBOUND:
                self.model.bindings[gpu] = binding._replace(driver="nvidia")

    def _need_driver(self):
        if not self.model.has_driver:
            self._install_driver()
            self.judge.settle()

    def _is_sound_on_nvidia(self, gpu):
        self._need_driver()
        switched = any(pod.kind.switches for pod in self.model.on(gpu))
        on_nvidia = self.model.bindings[gpu].driver == "nvidia" and not switched
        return on_nvidia and gpu not in self.model.faults

    @step(gpu=gpus, xid=st.sampled_from([_RESET_XID, _APPLICATION_XID, _LOST_XID]))
    def log_xid(self, gpu, xid):
        if self._is_sound_on_nvidia(gpu):
            # A reset shows only as a lower energy counter, in persistence mode.
            old = time.time() - 3600
            alter(self.node, self.addresses[gpu], powered_at=old, persistence="kernel")
            self.node.kernel.log_xid(self.addresses[gpu], xid)
            if xid != _APPLICATION_XID:
                self.model.faults[gpu] = xid

    @step(gpu=gpus, lasting=st.booleans())
    def hang(self, gpu, lasting):
        """With a call stuck on the GPU. A lasting hang is also there when the daemon starts."""
        if not self._is_sound_on_nvidia(gpu):
            return
        driver, address = self.driver, self.addresses[gpu]
        alter(self.node, address, faults={"*": "hang"})
        self.model.faults[gpu] = "hung"

        def reached():
            """A call gets stuck in its open, or later if the GPU has a worker already."""
            return sum(nvml_calls(self.node, kind, address) for kind in ("open", "stuck"))

        pod, before = driver.schedule(_NEEDS_NVML[gpu]), reached()
        rivals = [p for p in self.model.on(gpu) if p is not pod and p.kind.collides_with(pod.kind)]
        call = driver.pool.submit(driver.try_prepare, pod, 0.9 if rivals else 45)
        driver.sandbox.wait_for(lambda: call.done() or reached() > before, "a stuck call")
        driver.serve_bystander()
        if lasting:
            driver.kill()
        else:
            self._end_hangs()
        call.result()
        if lasting:
            driver.start()
        self._end_unless_prepared(pod)

    def _end_hangs(self):
        for gpu in [gpu for gpu, fault in self.model.faults.items() if fault == "hung"]:
            alter(self.node, self.addresses[gpu], faults={})
            del self.model.faults[gpu]

    @step()
    def repair(self):
        """Hangs end, and GPUs that ask for a reset get one. A lost GPU waits for a reboot."""
        self._end_hangs()
        for gpu in [gpu for gpu, fault in self.model.faults.items() if fault == _RESET_XID]:
            self.driver.drain(gpu)
            if gpu == DIVIDED:
                self._remove_instances()
            self._await_probe(self.addresses[gpu])
            self.driver.administer(self.node.kernel.reset, self.addresses[gpu])
            del self.model.faults[gpu]

    def _await_probe(self, address):
        """A reset before the first probe goes unseen. The second begins once that is acted on."""
        wanted = nvml_calls(self.node, "checkup", address) + 2
        self.driver.sandbox.wait_for(
            lambda: nvml_calls(self.node, "checkup", address) >= wanted, "two probes"
        )

    @step(
        2,
        gpu=st.sampled_from([PREBOUND, ON_DEMAND]),
        binding=st.sampled_from([NVIDIA, VFIO, Binding("nvidia", "nvidia"), Binding(None)]),
    )
    def rebind(self, gpu, binding):
        self._need_driver()
        if gpu in self.model.faults:
            return
        if gpu == ON_DEMAND or not all(pod.kind.vm for pod in self.model.on(gpu)):
            self.driver.drain(gpu)
        self.driver.administer(self.node.rebind, self.addresses[gpu], binding.driver)
        self.node.kernel.set_override(self.addresses[gpu], binding.override)
        self.model.bindings[gpu] = binding
        for pod in self.model.on(gpu):  # Its device was taken from under it.
            pod.ids = None
            self.driver.prepare(pod)

    @step(start=st.sampled_from([0, 6]))
    def divide(self, start):
        """The administrator makes a MIG instance, beside ours or not, or else removes theirs."""
        if not self._is_sound_on_nvidia(DIVIDED):
            return
        if start in self.model.instances:
            self.driver.drain(DIVIDED)
            self._remove_instances()
            return
        for pod in self.model.on(DIVIDED):
            if start in pod.kind.span or not pod.ids:
                self.driver.unprepare(pod)
        self.judge.settle()
        mig = self.node.mig(self.addresses[DIVIDED])
        mig.set_mode(True)
        mig.create(THEIR_PROFILE, start)
        self.model.instances.add(start)

    def _remove_instances(self):
        mig = self.node.mig(address := self.addresses[DIVIDED])
        for instance in self.node.hardware.read().gpus[address].instances:
            mig.destroy(instance.gi)
        mig.set_mode(False)
        self.model.instances.clear()


def search(number: int, examples: int, steps: int = 20, **options) -> None:
    """Failures are not shrunk: each attempt would wait out the patience."""
    chosen = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(number)(lambda: Machine(**options)), settings=chosen)
