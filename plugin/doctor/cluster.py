"""Checks the API server's version, its feature gates and our RBAC rights."""

from collections.abc import Iterator

from plugin.doctor.finding import Finding, failures, reported
from plugin.dra.features import probe_features
from plugin.dra.resource_api import GROUP, ResourceApi
from plugin.kube.api import Api, ApiError
from plugin.model import DRIVER_NAME
from plugin.model.report import NodeReport
from plugin.runtime.threads import in_parallel

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_NEEDED = (
    (GROUP, "resourceclaims", "get", ""),
    *(
        (GROUP, "resourceslices", verb, "")
        for verb in ("list", "watch", "create", "update", "delete")
    ),
    ("", "nodes", "get", ""),
)
_WANTED = {
    ("", "nodes/status", "patch", ""): "the Node's condition",
    ("", "nodes", "watch", ""): "mending that condition",
    ("", "events", "create", "default"): "Events",
}


def check_api(api: Api, report: NodeReport) -> Iterator[Finding]:
    """Check the API version and the gates. Raises ApiError if the server cannot be asked."""
    resources = ResourceApi(api)
    version = resources.discover()
    yield from failures(
        "API", reported(report, "NotPublished", "SliceAltered"), f"it serves {GROUP}/{version}"
    )
    try:
        features = probe_features(resources, DRIVER_NAME, report.setup.node_name)
    except ApiError as error:
        yield Finding("gates", "skip", f"a dry run of a ResourceSlice failed: {error}")
        return
    roles = [gpu.role for gpu in report.gpus if not gpu.role["exclude"]]
    gates = {
        "DRAPartitionableDevices": (features.counters, any(r["mig"] == "dynamic" for r in roles)),
        "DRAConsumableCapacity": (features.shares, any(r["shares"] != "disabled" for r in roles)),
        "DRADeviceTaints": (features.taints, False),
    }
    lacking = (
        f"a GPU's role needs {gate}; turn it on in the API server and the scheduler"
        for gate, (is_on, needed) in gates.items()
        if needed and not is_on
    )
    states = ", ".join(f"{gate} {'on' if is_on else 'off'}" for gate, (is_on, _) in gates.items())
    yield from failures("gates", lacking, states)


def check_rbac(api: Api, report: NodeReport) -> Iterator[Finding]:
    wanted = dict(_WANTED)
    if namespace := report.setup.mps_namespace:
        wanted |= {
            ("apps", "deployments", v, namespace): "MPS" for v in ("get", "create", "delete")
        }

    def is_denied(right: tuple[str, str, str, str]) -> bool:
        group, path, verb, namespace = right
        resource, _, subresource = path.partition("/")
        asked = {
            "group": group,
            "resource": resource,
            "subresource": subresource,
            "verb": verb,
            "namespace": namespace,
        }
        review = api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
        return not review["status"]["allowed"]

    rights = [*_NEEDED, *wanted]
    denied = [right for right, no in zip(rights, in_parallel(is_denied, rights), strict=True) if no]
    advice = "add that to our ClusterRole"
    needed = (right for right in denied if right not in wanted)
    faults = (f"we may not {verb} {resource}; {advice}" for _, resource, verb, _ in needed)
    yield from failures("RBAC", faults, "we have the rights that we need")
    for right in denied:
        if right in wanted:
            _, resource, verb, _ = right
            message = f"we may not {verb} {resource}; for {wanted[right]}, {advice}"
            yield Finding("RBAC", "warn", message)


def runtime_version(api: Api, node: str) -> str | None:
    stored = api.request("GET", f"/api/v1/nodes/{node}")
    return stored.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion") or None
