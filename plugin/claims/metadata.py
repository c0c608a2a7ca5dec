"""Device metadata files (KEP-5304), from which KubeVirt learns a passed-through GPU's address."""

from collections.abc import Sequence

import msgspec

from plugin.model import DRIVER_NAME
from plugin.model.claim import Claim
from plugin.model.device import Device, encode_attributes

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


def container_path(claim: Claim, request: str) -> str:
    folder = f"resourceclaims/{claim.ref.name}"
    if claim.pod_claim_name:  # A generated claim's own name is not known to the pod's author.
        folder = f"resourceclaimtemplates/{claim.pod_claim_name}"
    return f"{_IN_CONTAINER}/{folder}/{request}/{DRIVER_NAME}-metadata.json"


def render(claim: Claim, request: str, pool: str, devices: Sequence[Device]) -> bytes:
    listed = [
        {"driver": DRIVER_NAME, "pool": pool, "name": d.name, "attributes": encode_attributes(d)}
        for d in devices
    ]
    document = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": msgspec.structs.asdict(claim.ref) | {"generation": 1},
        "requests": [{"name": request, "devices": listed}],
    }
    if claim.pod_claim_name:
        document["podClaimName"] = claim.pod_claim_name
    return msgspec.json.encode(document) + b"\n"
