"""What a ResourceClaim asks of this node, and which configuration each device takes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from plugin.compat import old_names
from plugin.model import DRIVER_NAME
from plugin.model.claim_ref import ClaimRef, require_name
from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.model.opaque import KINDS, Config, VfioDeviceConfig, decode_config

__getattr__ = old_names(__name__)

ON_DEMAND_CLASS = f"vfio-on-demand.{DRIVER_NAME}"
POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"


class Allocation(Struct, frozen=True, omit_defaults=True):
    """One device that the scheduler chose."""

    request: str  # `name`, or `name/subrequest`.
    device: str
    admin: bool = False
    share_id: str | None = None
    device_class: str | None = None

    @property
    def parent_request(self) -> str:
        return self.request.partition("/")[0]


class ConfigEntry(Struct, frozen=True):
    """One entry of opaque configuration, and the requests that it is for."""

    requests: tuple[str, ...]
    config: Config

    def names(self, allocation: Allocation) -> bool:
        return allocation.request in self.requests or allocation.parent_request in self.requests


class Claim(Struct, frozen=True, omit_defaults=True):
    """All that is needed to prepare a claim again with no API server."""

    ref: ClaimRef
    allocations: tuple[Allocation, ...]
    entries: tuple[ConfigEntry, ...] = ()  # In rising precedence.
    pod_claim_name: str | None = None
    pods: tuple[str, ...] = ()
    """Those for which it was reserved when we read it."""
    pod_uids: tuple[str, ...] = ()

    def asks_passthrough(self, allocation: Allocation) -> bool:
        """An entry with no `requests` does not count: some schedulers emit every class's so."""
        named = (e for e in self.entries if e.names(allocation))
        by_config = any(isinstance(entry.config, VfioDeviceConfig) for entry in named)
        return by_config or allocation.device_class == ON_DEMAND_CLASS

    def config_for(self, allocation: Allocation, device_type: DeviceType) -> Config:
        """The last entry that applies, whole: entries are never merged."""
        kind = KINDS[device_type]
        for entry in reversed(self.entries):
            fits = isinstance(entry.config, kind)
            if entry.names(allocation) and not fits:
                raise PluginError(
                    f"request {allocation.request!r} has a {type(entry.config).__name__}, but "
                    f"{allocation.device} is a {device_type} device; use {kind.__name__}"
                )
            if fits and (entry.names(allocation) or not entry.requests):
                return entry.config
        return kind()


# The parts of the API object that we read. They have one shape in every API version.


class _Result(Struct, rename="camel"):
    """An item of `status.allocation.devices.results`."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")


class _Opaque(Struct):
    """One driver's parameters."""

    driver: str
    parameters: Any = None


class _Entry(Struct):
    """An item of `status.allocation.devices.config`."""

    source: str
    requests: tuple[str, ...] | None = None
    opaque: _Opaque | None = None


class _Devices(Struct):
    """`status.allocation.devices`."""

    results: list[_Result] = []
    config: list[_Entry] = []


class _Allocation(Struct):
    """`status.allocation`."""

    devices: _Devices = msgspec.field(default_factory=_Devices)


class _User(Struct):
    """An item of `status.reservedFor`."""

    name: str
    uid: str = ""


class _Status(Struct, rename="camel"):
    """A claim's `status`."""

    allocation: _Allocation | None = None
    reserved_for: list[_User] | None = None


def parse_claim(ref: ClaimRef, stored: dict[str, Any], pool: str) -> Claim:
    """Our part of a ResourceClaim that was read from the API server."""
    metadata = stored["metadata"]
    if metadata["uid"] != ref.uid:
        raise PluginError(
            f"it was deleted and created again (UID {metadata['uid']}, not {ref.uid}); "
            "recreate the pod"
        )
    status = msgspec.convert(stored.get("status", {}), _Status)
    if status.allocation is None:
        raise PluginError("it is not allocated; let the scheduler place the pod, with no nodeName")
    devices = status.allocation.devices

    results = [result for result in devices.results if result.driver == DRIVER_NAME]
    for result in results:
        if result.pool != pool:
            raise PluginError(
                f"{result.device} was allocated on node {result.pool!r}, but this is {pool!r}; "
                "recreate the pod so that it is scheduled there"
            )
        for part in result.request.split("/", 1):
            require_name("the request", part)
    if (pod_claim_name := metadata.get("annotations", {}).get(POD_CLAIM_NAME)) is not None:
        require_name(f"the annotation {POD_CLAIM_NAME}", pod_claim_name)

    classes = dict(_classes(stored.get("spec", {}).get("devices", {}).get("requests", [])))
    allocations = (
        Allocation(r.request, r.device, bool(r.admin_access), r.share_id, classes.get(r.request))
        for r in results
    )
    users = status.reserved_for or ()
    pods, uids = tuple(user.name for user in users), tuple(user.uid for user in users if user.uid)
    return Claim(ref, tuple(allocations), _entries(devices.config), pod_claim_name, pods, uids)


def is_reallocated(claim: Claim, stored: dict[str, Any], pool: str) -> bool:
    """Whether the stored claim is this one, but has since been given other devices."""
    allocation = msgspec.convert(stored.get("status", {}), _Status).allocation
    if allocation is None or stored["metadata"]["uid"] != claim.ref.uid:
        return False
    now = {(r.pool, r.device) for r in allocation.devices.results if r.driver == DRIVER_NAME}
    return now != {(pool, earlier.device) for earlier in claim.allocations}


def is_gone(claim: Claim, stored: dict[str, Any] | None, pool: str) -> bool:
    """Whether the claim has been deleted, or no longer has the devices that it had."""
    if stored is None or stored["metadata"]["uid"] != claim.ref.uid:
        return True
    return not stored.get("status", {}).get("allocation") or is_reallocated(claim, stored, pool)


def _classes(requests: list[dict[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """The class of each request and subrequest. v1beta1 has no `exactly` around it."""
    for request in requests:
        yield request["name"], request.get("exactly", request).get("deviceClassName")
        for option in request.get("firstAvailable", []):
            yield f"{request['name']}/{option['name']}", option.get("deviceClassName")


def _entries(entries: list[_Entry]) -> tuple[ConfigEntry, ...]:
    ours = []
    for index, entry in sorted(enumerate(entries), key=lambda e: e[1].source == "FromClaim"):
        if entry.opaque and entry.opaque.driver == DRIVER_NAME:
            origin = "claim" if entry.source == "FromClaim" else "DeviceClass"
            where = f"status.allocation.devices.config[{index}] (from the {origin})"
            config = decode_config(entry.opaque.parameters, where)
            ours.append(ConfigEntry(entry.requests or (), config))
    return tuple(ours)
