"""The `resource.k8s.io` group, in whichever version the server has."""

from plugin.kube.api import Api, ApiError, ApiUnavailable, Json
from plugin.model.claim import Claim, ClaimRef, is_reallocated
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")


class Resources:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._version: str | None = None

    def version(self, deadline: Deadline | None = None) -> str:
        return self._version or self.discover(deadline)

    def discover(self, deadline: Deadline | None = None) -> str:
        """Ask again: an upgrade of the cluster can take away the version in use."""
        try:
            served = self._api.request("GET", f"/apis/{GROUP}", deadline=deadline)["versions"]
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
        if (stored := self._find_claim(ref, deadline)) is None:
            raise PluginError("it does not exist; create it, or recreate the pod")
        return stored

    def is_gone(self, claim: Claim, deadline: Deadline, *, pool: str) -> bool:
        """Whether it no longer has the devices that it had. Raises if that is not known."""
        stored = self._find_claim(claim.ref, deadline)
        if stored is None or stored["metadata"]["uid"] != claim.ref.uid:
            return True
        return not stored.get("status", {}).get("allocation") or is_reallocated(claim, stored, pool)

    def _find_claim(self, ref: ClaimRef, deadline: Deadline) -> Json | None:
        version = self.version(deadline)
        path = f"/apis/{GROUP}/{version}/namespaces/{ref.namespace}/resourceclaims/{ref.name}"
        try:
            return self._api.request("GET", path, deadline=deadline)
        except ApiError as error:
            if error.status != 404:
                raise
            if self.discover(deadline) != version:
                raise ApiUnavailable(f"{GROUP}/{version} is no longer served") from error
            return None
