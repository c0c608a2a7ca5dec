"""Builders of the objects that cluster tests apply. `api` is `Kube.resource_api`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tests.rigs.cluster.layout import BUSYBOX_IMAGE

Object = dict[str, Any]

# As PID 1, a plain `sleep` would ignore SIGTERM and use up the whole grace period.
SLEEP = ["sh", "-c", "trap 'exit 0' TERM; sleep 86400 & wait"]


def sleeping_pod(
    name: str,
    *,
    claims: Sequence[str] = (),
    image: str = BUSYBOX_IMAGE,
    limits: Mapping[str, int | str] | None = None,
    mounts: Mapping[str, object] | None = None,
) -> Object:
    """A pod that uses the named ResourceClaims. `mounts` maps its paths to the node's."""
    volumes = {f"host-{n}": paths for n, paths in enumerate((mounts or {}).items())}
    container = {
        "name": "main",
        "image": image,
        "imagePullPolicy": "Never",
        "command": list(SLEEP),
        "resources": {"claims": [{"name": c} for c in claims], "limits": dict(limits or {})},
        "volumeMounts": [{"name": v, "mountPath": inside} for v, (inside, _) in volumes.items()],
    }
    spec = {
        "containers": [container],
        "resourceClaims": [{"name": c, "resourceClaimName": c} for c in claims],
        "volumes": [{"name": v, "hostPath": {"path": str(p)}} for v, (_, p) in volumes.items()],
        "restartPolicy": "Never",
        # With 0 the pod would vanish from the API before its claims were unprepared.
        "terminationGracePeriodSeconds": 3,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def resource_claim(
    api: str,
    name: str,
    device_class: str,
    *,
    count: int | None = 1,
    selectors: Sequence[str] = (),
    config: Sequence[Object] = (),
    admin_access: bool = False,
) -> Object:
    """A claim with one request, `gpu`, for `count` devices, or with None for all that match."""
    wanted: Object = {"deviceClassName": device_class, "selectors": cel(selectors)}
    wanted |= {"allocationMode": "All"} if count is None else {"count": count}
    if admin_access:
        wanted["adminAccess"] = True
    request = {"name": "gpu"} | (wanted if api == "v1beta1" else {"exactly": wanted})
    devices = {"requests": [request], "config": list(config)}
    return resource(api, "ResourceClaim", name, {"devices": devices})


def device_class(
    api: str, name: str, *, selectors: Sequence[str] = (), config: Sequence[Object] = ()
) -> Object:
    return resource(api, "DeviceClass", name, {"selectors": cel(selectors), "config": list(config)})


def opaque(driver: str, parameters: Object, requests: Sequence[str] = ()) -> Object:
    """An entry for the `config` of a claim or, without `requests`, of a class."""
    entry = {"opaque": {"driver": driver, "parameters": parameters}}
    return (entry | {"requests": list(requests)}) if requests else entry


def resource(api: str, kind: str, name: str, spec: Object) -> Object:
    version = f"resource.k8s.io/{api}"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def cel(expressions: Sequence[str]) -> list[Object]:
    return [{"cel": {"expression": expression}} for expression in expressions]


def at_address(*addresses: str) -> str:
    return f"device.attributes['resource.kubernetes.io'].pciBusID in {list(addresses)}"


def listed(objects: Sequence[Object]) -> Object:
    return {"apiVersion": "v1", "kind": "List", "items": list(objects)}
