"""Plays the kubelet against a forked daemon, and keeps the model in step with the answers."""

import itertools
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc

from plugin.sim.objects import Refusal
from tests.rigs.model.launcher import MutantSandbox
from tests.rigs.model.promises import Broken, Judge, Model, Pod
from tests.rigs.model.world import KINDS, ON_DEMAND, allocate, build_node
from tests.support.probes import Probes

KUBELET_SECONDS = 45
BRIEF_SECONDS = 0.9
"""For calls that the daemon has every right to spend on waiting."""

_TEE = """\
#!/bin/sh
grep -qs '"driver":"nvidia","override":' {record} || echo "$1" >>{root}/sim/unrecorded.log
exec {root}/sim/bin/tee "$@"
"""


class Driver:
    def __init__(self, mutation: str | None, patience: float) -> None:
        self._cleanup = ExitStack()
        root = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.node, self._roles = build_node(root)
        self.pool = self._cleanup.enter_context(ThreadPoolExecutor())
        self.sandbox = sandbox = MutantSandbox(root, self.node.environment)
        self._cleanup.enter_context(closing(sandbox))
        sandbox.mutation, sandbox.patience = mutation, patience
        record = sandbox.data_dir / f"gpus/{self.node.addresses[ON_DEMAND]}.json"
        self.node.put("spy/tee", _TEE.format(record=record, root=root)).chmod(0o755)
        sandbox.environment["PATH"] = f"{root}/spy:{sandbox.environment['PATH']}"
        self.model, self._probes, self._numbers = Model(), Probes(), itertools.count()
        self.model.boot()
        self.judge = Judge(self.node, sandbox, self.model, self._probes)

    def close(self) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """The old slices go, or they would pass for the new daemon's."""
        for stale in self.sandbox.slices():
            self.sandbox.api.objects.delete("resourceslices", stale["metadata"]["name"])
        self.sandbox.start(self._roles, "--rescan-interval=0.2", self._probes.flags[0])

    def kill(self) -> None:
        self.sandbox.stop(signal.SIGKILL)

    def schedule(self, name: str) -> Pod:
        """With no regard for other claims: the scheduler frees a GPU before its pod has stopped."""
        ref = allocate(self.sandbox, f"{name}-{next(self._numbers)}", KINDS[name])
        self.model.pods.append(pod := Pod(ref, KINDS[name]))
        return pod

    def try_prepare(self, pod: Pod, timeout: float = KUBELET_SECONDS) -> str:
        """The error, if there is one."""
        try:
            answer = self.sandbox.kubelet.prepare(pod.ref, timeout=timeout)[pod.ref.uid]
        except grpc.RpcError as error:
            return str(error.code())
        if not answer.error:
            pod.ids = [cdi_id for device in answer.devices for cdi_id in device.cdi_device_ids]
            self.judge.check_answer(pod)
        return answer.error

    def prepare(self, pod: Pod) -> None:
        def refusal():
            error = self.try_prepare(pod)
            return error and (9, f"{pod.ref} is refused a free and sound device: {error}")

        if self.model.can_serve(pod):
            self.judge.eventually(refusal)
        else:
            self.try_prepare(pod, BRIEF_SECONDS)

    def try_unprepare(self, pod: Pod, timeout: float = KUBELET_SECONDS) -> str:
        try:
            return self.sandbox.kubelet.unprepare(pod.ref, timeout=timeout)[pod.ref.uid].error
        except grpc.RpcError as error:
            return str(error.code())

    def unprepare(self, pod: Pod, *, api_down: bool = False) -> None:
        def refuse(*_):
            raise Refusal(503, "the API server is down")

        def failure():
            hung = self.model.faults.get(pod.kind.gpu) == "hung"
            error = self.try_unprepare(pod, BRIEF_SECONDS if hung else KUBELET_SECONDS)
            return error and (6, f"{pod.ref} cannot be unprepared: {error}")

        api, usual = self.sandbox.api, self.sandbox.api.intercept
        api.intercept = refuse if api_down else usual
        self.judge.eventually(failure)
        api.intercept = usual
        api.objects.delete("resourceclaims/default", pod.ref.name)
        self.model.pods.remove(pod)
        self.model.ended.append(pod)

    def drain(self, gpu: int) -> None:
        for pod in self.model.on(gpu):
            self.unprepare(pod)
        self.judge.settle()

    def serve_bystander(self) -> None:
        """In one attempt, whatever is the matter with the other GPUs."""
        pod = self.schedule("bystander")
        if error := self.try_prepare(pod, 20) or self.try_unprepare(pod, 20):
            raise Broken(7, f"another GPU's fault cost a sound one its claim: {error}")
        self.unprepare(pod)

    def administer(self, action, *arguments) -> None:
        """Something that waits, in the kernel, for the GPU to be closed."""
        done = self.pool.submit(action, *arguments)
        self.judge.eventually(lambda: None if done.done() else (10, f"{action.__name__} hangs"))
        done.result()
