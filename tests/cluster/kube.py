"""kubectl, bound to one test's namespace."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.cluster.manifests import Object
from tests.rigs.cluster.layout import CONTROL_PLANE, NODE
from tests.rigs.cluster.layout import SELF as RIG
from tests.support.waiting import wait_for

# Reasons for a container to be waiting that more waiting will not cure.
HOPELESS = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
}


class CommandFailed(AssertionError):
    """A command exited with an error. The message holds all its output."""


def run(*argv: object, stdin: str | None = None, check: bool = True) -> str:
    __tracebackhide__ = True
    words = [str(word) for word in argv]
    done = subprocess.run(words, input=stdin or "", capture_output=True, text=True, timeout=180)
    if check and done.returncode:
        output = done.stdout + done.stderr
        raise CommandFailed(f"`{shlex.join(words)}` exited with {done.returncode}:\n{output}")
    return done.stdout


class Kube:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.node = os.environ["CLUSTER_NODE"]
        self._created: list[str] = []
        self._stopped: set[str] = set()

    @functools.cached_property
    def resource_api(self) -> str:
        """The preferred version of resource.k8s.io, such as `v1`."""
        group = json.loads(self.kubectl("get", "--raw=/apis/resource.k8s.io"))
        return group["preferredVersion"]["version"]

    @functools.cached_property
    def has_dra(self) -> bool:
        return "resource.k8s.io/" in self.kubectl("api-versions")

    def kubectl(self, *args: object, stdin: str | None = None, check: bool = True) -> str:
        return run("kubectl", f"--namespace={self.namespace}", *args, stdin=stdin, check=check)

    def apply(self, *objects_or_paths: Object | Path | str) -> None:
        """Create or update objects. New ones go with the namespace, even if cluster-wide."""
        for item in objects_or_paths:
            source, stdin = ("-", json.dumps(item)) if isinstance(item, dict) else (item, None)
            for line in self.kubectl("apply", "-f", source, stdin=stdin).splitlines():
                if line.endswith(" created"):
                    self._created.append(line.split()[0])

    def get(self, kind: str, name: str | None = None) -> Any:
        """One object, or with no name the list of all."""
        if name is None:
            return json.loads(self.kubectl("get", kind, "--output=json"))["items"]
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def delete(self, kind: str, *names: str, timeout: float = 60) -> None:
        """Return once the objects are gone; for a pod, that is after its claims' unprepare."""
        if names:
            self.kubectl("delete", kind, *names, "--ignore-not-found", f"--timeout={timeout}s")

    def slices(self) -> list[Object]:
        return self.get("resourceslices")

    def exec(self, pod: str, *argv: object) -> str:
        return self.kubectl("exec", pod, "--", *argv)

    def logs(self, pod: str) -> str:
        return self.kubectl("logs", pod, "--all-containers")

    def events(self, name: str) -> str:
        return self.kubectl("get", "events", f"--field-selector=involvedObject.name={name}")

    def wait_running(self, pod: str, timeout: float = 60) -> Object:
        """Return the pod once all its containers run. Give up at once if they never will."""
        __tracebackhide__ = True
        try:
            return wait_for(lambda: if_running(self.get("pod", pod)), f"pod {pod} to run", timeout)
        except AssertionError as error:
            log = self.kubectl("logs", pod, "--all-containers", "--tail=50", check=False)
            raise AssertionError(f"{error}\n\nLog:\n{log}\nEvents:\n{self.events(pod)}") from None

    def wait_scheduled(self, pod: str) -> None:
        """Return once the pod has a node; by then its claims' allocations are written."""
        __tracebackhide__ = True
        try:
            wait_for(lambda: "nodeName" in self.get("pod", pod)["spec"], f"a node for {pod}", 120)
        except AssertionError as error:
            raise AssertionError(f"{error}\n\nEvents:\n{self.events(pod)}") from None

    def wait_unschedulable(self, pod: str) -> str:
        """Return why the scheduler, having tried, leaves the pod Pending."""

        def refusal() -> str | None:
            found = self.get("pod", pod)
            assert "nodeName" not in found["spec"], f"pod {pod} was scheduled"
            conditions = found["status"].get("conditions", [])
            return next((c["message"] for c in conditions if c["reason"] == "Unschedulable"), None)

        return wait_for(refusal, f"the scheduler to turn down pod {pod}")

    def allocatable(self, resource: str) -> int:
        return int(self.get("node", self.node)["status"]["allocatable"].get(resource, 0))

    def restart(self, component: str) -> None:
        run(*RIG, "restart", component)
        self._stopped.discard(component)

    def stop(self, component: str) -> None:
        """Stop a component until `start`, or until the end of the test."""
        self._stopped.add(component)
        run(*RIG, "stop", component)

    def start(self, component: str) -> None:
        run(*RIG, "start", component)
        self._stopped.discard(component)

    def release_claims(self) -> None:
        """Delete the pods that use claims. Call this while their plugin still runs."""
        for component in CONTROL_PLANE + NODE:
            if component in self._stopped:
                self.start(component)
        pods = [p["metadata"]["name"] for p in self.get("pods") if p["spec"].get("resourceClaims")]
        try:
            self.delete("pods", *pods, timeout=20)
        except CommandFailed:
            warnings.warn(f"forcing the deletion of {pods}: is their plugin gone?", stacklevel=2)
            self.kubectl("delete", "pods", *pods, "--ignore-not-found", "--force")

    def clean_up(self) -> None:
        """Leave every device free for the next test. The namespace itself lingers a little."""
        try:
            self.release_claims()
        finally:
            doomed = [f"namespace/{self.namespace}", *self._created]
            self.kubectl("delete", *doomed, "--ignore-not-found", "--wait=false")
        kinds = "pods,resourceclaims" if self.has_dra else "pods"
        self.kubectl("delete", kinds, "--all", "--timeout=60s")


def if_running(pod: Object) -> Object | None:
    name, status = pod["metadata"]["name"], pod["status"]
    containers = status.get("containerStatuses", [])
    states = [c["state"] for c in status.get("initContainerStatuses", []) + containers]
    hopeless = any(state.get("waiting", {}).get("reason") in HOPELESS for state in states)
    if hopeless or status["phase"] in ("Failed", "Succeeded"):
        detail = status.get("message") or json.dumps(states)
        raise AssertionError(f"pod {name} will not run ({status['phase']}): {detail}")
    return pod if containers and all("running" in c["state"] for c in containers) else None


@contextlib.contextmanager
def temporary_namespace() -> Iterator[Kube]:
    kube = Kube(f"test-{secrets.token_hex(4)}")
    kube.kubectl("create", "namespace", kube.namespace)
    try:
        # Pods are refused without the first, and start late without the second.
        needed = ["serviceaccount/default", "configmap/kube-root-ca.crt"]
        wait_for(
            lambda: kube.kubectl("get", *needed, "--output=name", check=False).split() == needed,
            "the namespace's default service account",
        )
        yield kube
    finally:
        kube.clean_up()
