"""The `resource.k8s.io` group, in whichever version the server has."""

from plugin.kube.api import Api, ApiError, ApiUnavailable, Json
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")


class ResourceApi:
    """Finds that version, and reads ResourceClaims in it."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._version: str | None = None

    def version(self, deadline: Deadline | None = None) -> str:
        return self._version or self.discover(deadline)

    def discover(self, deadline: Deadline | None = None) -> str:
        """Ask again: an upgrade of the cluster can take away the version in use."""
        try:
            served = self.api.request("GET", f"/apis/{GROUP}", deadline=deadline)["versions"]
        except ApiError as error:
            if error.status != 404:
                raise
            served = []
        for version in VERSIONS:
            if any(entry["version"] == version for entry in served):
                self._version = version
                return version
        raise ApiError(
            f"the API server has none of {GROUP} {', '.join(VERSIONS)}; use Kubernetes 1.34 or "
            "later, or enable dynamic resource allocation on 1.32 or 1.33"
        )

    def slices_path(self) -> str:
        return f"/apis/{GROUP}/{self.version()}/resourceslices"

    def claim(self, ref: ClaimRef, deadline: Deadline) -> Json:
        if (stored := self.find_claim(ref, deadline)) is None:
            raise PluginError("it does not exist; create it, or recreate the pod")
        return stored

    def find_claim(self, ref: ClaimRef, deadline: Deadline) -> Json | None:
        version = self.version(deadline)
        path = f"/apis/{GROUP}/{version}/namespaces/{ref.namespace}/resourceclaims/{ref.name}"
        try:
            return self.api.request("GET", path, deadline=deadline)
        except ApiError as error:
            if error.status != 404:
                raise
            if self.discover(deadline) != version:
                raise ApiUnavailable(f"{GROUP}/{version} is no longer served") from error
            return None
