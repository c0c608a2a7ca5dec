"""Finds out which optional fields of a ResourceSlice the API server keeps."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from plugin.kube.api import Api, Json
from plugin.kube.resources import GROUP, Resources
from plugin.kube.slices import Features, build_slices
from plugin.model import DRIVER_NAME
from plugin.model.device import CounterSet, Device, DeviceType, Taint
from plugin.runtime.status import Problem
from plugin.runtime.timing import timestamp

_FIELDS = {"counters": "consumesCounters", "taints": "taints", "shares": "allowMultipleAllocations"}


def probe_features(api: Api, resources: Resources, node: str) -> Features:
    """By a dry run, so that overlapping devices are never on offer even for a moment."""
    minor = re.match(r"\d*", api.request("GET", "/version")["minor"])
    features = Features(counters_apart=int((minor and minor[0]) or 0) >= 35)
    sample = Device(
        "sample",
        DeviceType.GPU,
        "",
        {"type": "sample"},
        {},
        counter_set=CounterSet("sample", {"sample": 1}),
        consumes={"sample": 1},
        shares={},
        taint=Taint(f"{DRIVER_NAME}/sample", "", timestamp()),
    )
    *_, spec = build_slices([sample], node, resources.version(), features).values()
    body = {
        "apiVersion": f"{GROUP}/{resources.version()}",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "dry-run-"},
        "spec": spec,
    }
    stored = api.request("POST", resources.slices_path(), body, query={"dryRun": "All"})
    return without_dropped(features, spec, stored["spec"])


def without_dropped(features: Features, sent: Json, stored: Json) -> Features:
    dropped = _fields_in(sent) - _fields_in(stored)
    return replace(features, **{name: False for name, field in _FIELDS.items() if field in dropped})


def _fields_in(spec: Json) -> set[str]:
    return {field for device in spec.get("devices", []) for field in device.get("basic", device)}


def fallbacks(features: Features, devices: Sequence[Device]) -> Iterator[Problem]:
    if not features.counters and any(device.counter_set for device in devices):
        yield Problem(
            "DynamicMigOff",
            "the API server drops counters, so only the devices that exist are on offer; turn on "
            "its gate DRAPartitionableDevices",
        )
    if not features.shares and any(device.shares is not None for device in devices):
        yield Problem(
            "SharesOff",
            "the API server drops shares, so each device goes to one claim; turn on its gate "
            "DRAConsumableCapacity",
        )
