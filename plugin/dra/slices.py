"""Turns devices into ResourceSlices. This is the only place that knows their shape."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from plugin.kube.api import Json
from plugin.model.quantity import format_quantity
from plugin.model.slice_device import Range, SliceDevice, encode_attribute_values

MAX_DEVICES = 128
_MAX_COUNTER_SETS = 8
_MAX_NAME = 253


def slice_name(index: int, driver: str, node: str) -> str:
    """A fixed name makes a repeated create harmless. The allocator tries slices in name order."""
    name = f"{index:05x}-{driver}-{node}"
    if len(name) <= _MAX_NAME:
        return name
    return f"{name[:235].rstrip('.-')}-{hashlib.sha256(node.encode()).hexdigest()[:16]}"


class Features(Struct, frozen=True):
    """What the server keeps. With a feature's gate off, it drops the fields and says nothing."""

    counters: bool = True
    taints: bool = True
    shares: bool = True
    counters_apart: bool = False
    """From Kubernetes 1.35, a slice holds devices or counters and never both."""


def needs_features(devices: Sequence[SliceDevice]) -> bool:
    return any(d.counter_set or d.taint or d.shares is not None for d in devices)


def build_slices(
    devices: Sequence[SliceDevice], driver: str, node: str, version: str, features: Features
) -> dict[str, Json]:
    """Each slice's spec by its name, complete but for the pool's generation."""
    groups: dict[str | None, list[SliceDevice]] = {None: []}
    counter_sets: dict[str | None, Json] = {}
    for wanted in devices:
        if (device := _within(features, wanted)) is None:
            continue
        if counter_set := device.counter_set:
            counter_sets[counter_set.name] = {
                "name": counter_set.name,
                "counters": _amounts(counter_set.counters),
            }
        groups.setdefault(counter_set.name if counter_set else None, []).append(device)

    parts: list[Json] = []
    if features.counters_apart:
        parts += (
            {"sharedCounters": part}
            for part in _split(list(counter_sets.values()), _MAX_COUNTER_SETS)
        )
    for name, group in groups.items():
        # The scheduler of 1.34 also checks a request's nth device against the capacity of the
        # slice's nth. If that one is shared and full, it blocks all the others.
        group.sort(key=lambda device: device.shares is not None)
        encoded = [_device(device, version) for device in group]
        if name and not features.counters_apart:
            parts.append({"sharedCounters": [counter_sets[name]], "devices": encoded[:MAX_DEVICES]})
        else:
            is_plain = not name and not any(device.taint for device in group)
            parts += (
                {"devices": p}
                for p in _split(encoded, MAX_DEVICES if is_plain else MAX_DEVICES // 2)
            )
    common = {
        "driver": driver,
        "nodeName": node,
        "pool": {"name": node, "resourceSliceCount": len(parts)},
    }
    return {slice_name(index, driver, node): common | part for index, part in enumerate(parts)}


def _within(features: Features, device: SliceDevice) -> SliceDevice | None:
    """The device as far as the server can keep it. Those that exist at one time never overlap."""
    if (device.taint and not features.taints) or not (device.exists or features.counters):
        return None
    return replace(
        device,
        counter_set=device.counter_set if features.counters else None,
        shares=device.shares if features.shares else None,
    )


def _split(items: list[Json], size: int) -> list[list[Json]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _amounts(amounts: dict[str, int]) -> dict[str, Json]:
    return {name: {"value": format_quantity(amount)} for name, amount in amounts.items()}


def _device(device: SliceDevice, version: str) -> Json:
    body: Json = {"attributes": encode_attribute_values(device.attributes)}
    if device.capacity:
        body["capacity"] = _amounts(device.capacity)
    if device.shares is not None:
        body["allowMultipleAllocations"] = True
        for name, limits in device.shares.items():
            body["capacity"][name]["requestPolicy"] = _policy(limits, device.capacity[name])
    if device.counter_set:
        consumes = {"counterSet": device.counter_set.name, "counters": _amounts(device.consumes)}
        body["consumesCounters"] = [consumes]
    if taint := device.taint:
        value = {"value": taint.value} if taint.value else {}
        body["taints"] = [
            {"key": taint.key, **value, "effect": "NoSchedule", "timeAdded": taint.time}
        ]
    return {"name": device.name} | ({"basic": body} if version == "v1beta1" else body)


def _policy(limits: Range, most: int) -> Json:
    valid = {"min": limits.least, "max": most}
    if limits.step and limits.least + limits.step <= most:
        valid["step"] = limits.step
    amounts = {key: format_quantity(amount) for key, amount in valid.items()}
    return {"default": format_quantity(limits.default), "validRange": amounts}
