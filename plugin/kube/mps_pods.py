"""The Deployments in which MPS daemons run. They are named as the Go driver names its own."""

from plugin.claims.mps import KEEPER, POD_DRIVER_ROOT
from plugin.host.mps import MpsFolder
from plugin.kube.api import Api, ApiError, Json
from plugin.model.errors import PluginError, Unavailable
from plugin.model.settings import Settings
from plugin.runtime.timing import Deadline


class MpsPods:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self.namespace = settings.namespace if settings.image_name else None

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
            self._api.request("POST", _path(self._settings.namespace), body, deadline=deadline)
        except ApiError as error:
            if error.status == 403:
                raise PluginError(
                    f"{error}; allow it, or under the GPU Operator set the gate MPSSupport"
                ) from error
            if error.status != 409:
                raise

    def delete(self, namespace: str, name: str, deadline: Deadline) -> None:
        path, options = f"{_path(namespace)}/{_name(name)}", {"propagationPolicy": "Foreground"}
        try:
            if (
                "deletionTimestamp"
                not in self._api.request("GET", path, deadline=deadline)["metadata"]
            ):
                self._api.request("DELETE", path, options, deadline=deadline)
        except ApiError as error:
            # With no right even to read one, we cannot have made one.
            if error.status == 404 or (error.status == 403 and " to GET " in str(error)):
                return
            raise
        raise Unavailable(f"the Deployment {namespace}/{_name(name)} is still being deleted")

    def _pod(self, folder: MpsFolder, driver_root: str) -> Json:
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
            "command": ["python3", *KEEPER, "/mps"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "securityContext": {"privileged": True},
            "volumeMounts": [
                {"name": name, "mountPath": inside, "readOnly": name == "driver"}
                for name, (_, inside) in volumes.items()
            ],
        }
        return {
            "nodeName": settings.node_name,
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


def _path(namespace: str) -> str:
    return f"/apis/apps/v1/namespaces/{namespace}/deployments"
