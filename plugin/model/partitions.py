"""Builds the devices to publish for a GPU with static or dynamic MIG."""

import re
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from plugin.model.device import Device, mig_device
from plugin.model.gpu import Card, Facts
from plugin.model.mig import Placement
from plugin.model.slice_device import CounterSet

_HOPPER = 9  # From this compute capability on, MIG mode changes with no reset.


def static_devices(parent: str, card: Card, facts: Facts) -> Iterator[Device]:
    for instance in facts.mig.usable:
        device = mig_device(parent, card, facts, instance.placement, instance.uuid)
        occupied = {f"memorySlice{n}": 1 for n in _slices(instance.placement)}
        yield replace(device, capacity=device.capacity | occupied)


def switches_mode_freely(facts: Facts) -> bool:
    return int((facts.compute_capability or "0").partition(".")[0]) >= _HOPPER


def can_divide(facts: Facts) -> bool:
    return bool(facts.mig.profiles) and (facts.mig.enabled or switches_mode_freely(facts))


def dynamic_devices(
    whole: Device, card: Card, facts: Facts, ours: Collection[Placement], *, mode_is_ours: bool
) -> Iterator[Device]:
    """Yield the whole GPU and each MIG placement, except what others' instances rule out.

    Nothing here but `exists` depends on which of our own partitions exist, so making and destroying
    them costs no write to the API server.
    """
    mig = facts.mig
    placements = [Placement(p.id, start, p.size) for p in mig.profiles for start in p.starts]
    foreign = [i.placement for i in mig.instances if i.placement not in ours]
    needs = {place: _needs(mig.profile(place).capacity, place) for place in placements + foreign}
    total = _largest(needs.values())
    counter_set = CounterSet(f"{whole.name}-counter-set", total)
    left = {k: n - sum(needs[place].get(k, 0) for place in foreign) for k, n in total.items()}

    if not foreign and (mode_is_ours or not mig.enabled):
        capacity = _largest(profile.capacity for profile in mig.profiles)
        yield replace(
            whole,
            capacity=capacity,
            exists=not mig.enabled,
            counter_set=counter_set,
            consumes=total,
        )
    for place in needs:
        instance = mig.instance_at(place)
        uuid = instance.uuid if instance else None
        if place in foreign:
            is_offered = bool(uuid)
            published_uuid = uuid
        else:
            is_offered = all(n <= left[k] for k, n in needs[place].items())
            published_uuid = None
        if is_offered:
            device = mig_device(whole.name, card, facts, place, published_uuid)
            yield replace(device, exists=bool(uuid), counter_set=counter_set, consumes=needs[place])


def _slices(placement: Placement) -> range:
    return range(placement.start, placement.start + placement.size)


def _needs(capacity: dict[str, int], placement: Placement) -> dict[str, int]:
    counters = {re.sub("(?=[A-Z])", "-", name).lower(): n for name, n in capacity.items() if n}
    return counters | {f"memory-slice-{n}": 1 for n in _slices(placement)}


def _largest(amounts: Iterable[dict[str, int]]) -> dict[str, int]:
    largest: dict[str, int] = {}
    for entry in amounts:
        largest |= {name: max(n, largest.get(name, 0)) for name, n in entry.items()}
    return largest
