"""Finds out which optional fields of a ResourceSlice the API server keeps."""

import re

from msgspec.structs import replace

from plugin.dra.resource_api import GROUP, ResourceApi
from plugin.dra.slices import Features, build_slices
from plugin.kube.api import Json
from plugin.model.slice_device import CounterSet, SliceDevice, Taint
from plugin.runtime.timing import timestamp

_FIELDS = {"counters": "consumesCounters", "taints": "taints", "shares": "allowMultipleAllocations"}


def probe_features(resources: ResourceApi, driver: str, node: str) -> Features:
    """By a dry run, so that overlapping devices are never on offer even for a moment."""
    minor = re.match(r"\d+", resources.api.request("GET", "/version")["minor"])
    features = Features(counters_apart=minor is not None and int(minor[0]) >= 35)
    sample = SliceDevice(
        "sample",
        {"type": "sample"},
        counter_set=CounterSet("sample", {"sample": 1}),
        consumes={"sample": 1},
        shares={},
        taint=Taint(f"{driver}/sample", "", timestamp()),
    )
    *_, spec = build_slices([sample], driver, node, resources.version(), features).values()
    body = {
        "apiVersion": f"{GROUP}/{resources.version()}",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "dry-run-"},
        "spec": spec,
    }
    stored = resources.api.request("POST", resources.slices_path(), body, query={"dryRun": "All"})
    return without_dropped(features, spec, stored["spec"])


def without_dropped(features: Features, sent: Json, stored: Json) -> Features:
    dropped = _fields_in(sent) - _fields_in(stored)
    return replace(features, **{name: False for name, field in _FIELDS.items() if field in dropped})


def _fields_in(spec: Json) -> set[str]:
    return {field for device in spec.get("devices", []) for field in device.get("basic", device)}
