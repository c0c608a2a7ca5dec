"""The Deployments in which MPS daemons run. They are named as the Go driver names its own."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from plugin.config.settings import MpsSettings
from plugin.host.mps import MpsFolder
from plugin.kube.errors import ApiError, NoCredentials
from plugin.model.errors import PluginError, Unavailable
from plugin.runtime.timing import Deadline

if TYPE_CHECKING:
    from plugin.kube.api import Api

log = logging.getLogger(__name__)

SUPERVISOR = ("-P", "-m", "plugin.host.mps_keeper")
"""Python's arguments for running the supervisor of a folder."""
POD_DRIVER_ROOT = "/driver-root"


class MpsPods:
    """Runs supervisors as pods, because a child of ours would end with our container."""

    def __init__(self, api: Callable[[], "Api"], settings: MpsSettings, node: str) -> None:
        self._api = api
        self._settings = settings
        self._node = node
        self.namespace = settings.namespace if settings.image_name else None
        """Where new ones go. None if we are not in a pod ourselves."""

    def create(self, name: str, folder: MpsFolder, driver_root: str, deadline: Deadline) -> None:
        labels = {"app.kubernetes.io/name": "gpu-dra-mps", "gpu.nvidia.com/mps-daemon": name}
        body = {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": _name(name), "labels": labels},
            "spec": {
                "replicas": 1,
                "selector": {"matchLabels": labels},
                "template": {
                    "metadata": {"labels": labels},
                    "spec": self._pod(folder, driver_root),
                },
            },
        }
        try:
            self._api().request("POST", _path(self._settings.namespace), body, deadline=deadline)
        except ApiError as error:
            if error.status == 403:
                raise PluginError(
                    f"{error}; allow it, or under the GPU Operator set the gate MPSSupport"
                ) from error
            if error.status != 409:
                raise

    def require_admitted(self, namespace: str, name: str, deadline: Deadline) -> None:
        """Raise if a quota or a policy refuses its pod. Only the Deployment's status tells."""
        try:
            stored = self._api().request("GET", _path(namespace, name), deadline=deadline)
        except ApiError:
            return  # The pod may start all the same.
        for condition in stored.get("status", {}).get("conditions") or ():
            if (condition.get("type"), condition.get("status")) == ("ReplicaFailure", "True"):
                raise PluginError(
                    f"the MPS daemon's pod is refused: {condition.get('message')}; allow it in "
                    f"the namespace {namespace}"
                )

    def delete(self, namespace: str, name: str, deadline: Deadline) -> None:
        """Raises Unavailable until its pod is gone."""
        path, title = _path(namespace, name), f"the Deployment {namespace}/{_name(name)}"
        try:
            stored = self._api().request("GET", path, deadline=deadline)
        except ApiError as error:
            # With no spec its pod leaves the GPUs alone, so they need not wait for someone else.
            if isinstance(error, NoCredentials) or error.status == 403:
                log.warning("cannot read %s; if it exists, delete it: %s", title, error)
            elif error.status != 404:
                raise
            return
        if "deletionTimestamp" not in stored["metadata"]:
            try:
                options = {"propagationPolicy": "Foreground"}
                self._api().request("DELETE", path, options, deadline=deadline)
            except ApiError as error:
                if error.status != 404:
                    raise
                return
        raise Unavailable(f"{title} is still being deleted")

    def _pod(self, folder: MpsFolder, driver_root: str) -> dict[str, Any]:
        settings = self._settings
        volumes = {
            "folder": (str(folder.path), "/mps"),
            "shm": (str(folder.shm), "/dev/shm"),
            "driver": (driver_root, POD_DRIVER_ROOT),
        }
        container = {
            "name": "mps",
            "image": settings.image_name,
            "imagePullPolicy": settings.image_pull_policy or None,
            "command": ["python3", *SUPERVISOR, "/mps"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "securityContext": {"privileged": True},
            "volumeMounts": [
                {"name": name, "mountPath": inside, "readOnly": name == "driver"}
                for name, (_, inside) in volumes.items()
            ],
        }
        return {
            "nodeName": self._node,
            "hostPID": True,  # The server tells its clients apart by their PIDs.
            "priorityClassName": "system-node-critical",
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 10,
            "serviceAccountName": settings.service_account_name or None,
            "automountServiceAccountToken": False,
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "containers": [container],
            "volumes": [
                {"name": n, "hostPath": {"path": path}} for n, (path, _) in volumes.items()
            ],
        }


def _name(daemon: str) -> str:
    return f"mps-control-daemon-{daemon}"


def _path(namespace: str, daemon: str | None = None) -> str:
    collection = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    return f"{collection}/{_name(daemon)}" if daemon else collection
