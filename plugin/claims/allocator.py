"""Chooses and grants units of a device-plugin resource."""

from collections.abc import Sequence

from plugin.claims.allotment import Allotment, Allotments
from plugin.host.driver import stamp
from plugin.host.live_settings import LiveSettings
from plugin.inventory.inventory import Inventory
from plugin.inventory.resources import Resource, Unit, build_resources
from plugin.inventory.snapshot import Snapshot
from plugin.inventory.usage import Usage
from plugin.model.errors import Busy, PluginError
from plugin.model.topology import choose_replicas, closeness, closest_group
from plugin.runtime.status import Problem

Offer = tuple[dict[str, Resource], list[Problem]]


class Allocator:
    def __init__(
        self, inventory: Inventory, settings: LiveSettings, usage: Usage, allotments: Allotments
    ) -> None:
        self._inventory = inventory
        self._settings = settings
        self._usage = usage
        self._allotments = allotments
        self._last: tuple[object, object, Offer] = (None, None, ({}, []))
        self._specs_follow: object = None

    def offer(self) -> Offer:
        return self._offer(self._inventory.snapshot)

    def keep_specs(self) -> None:
        snapshot, settings = self._inventory.snapshot, self._settings.current
        if not snapshot.settled:  # Or a restart of ours would take GPUs out for a moment.
            return
        if self._specs_follow != (snapshot, settings, stamp(str(settings.cdi_root))):
            self._write_specs(snapshot)
            self._specs_follow = snapshot, settings, stamp(str(settings.cdi_root))

    def prefer(
        self, resource: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        offered = self.offer()[0].get(resource, Resource({}))
        units = offered.units
        usable = [name for name in available if name in units and units[name].healthy]
        if not units.keys() >= set(required):
            return list(required)  # Allocate will say what is wrong with them.
        if offered.replicated or any(unit.instance for unit in units.values()):
            parents = {n: u.uuid if offered.replicated else u.gpu.address for n, u in units.items()}
            packed = self._settings.current.shared_devices_allocation_policy == "packed"
            return choose_replicas(parents, usable, required, size, packed=packed)
        return closest_group(usable, required, size, lambda a, b: _closeness(units[a], units[b]))

    def allocate(self, resource: str, ids: Sequence[str]) -> Allotment:
        # The grant is noted between two looks. So either a change of sides sees it and waits, or
        # the second look sees the change.
        units = self._units(self._inventory.snapshot, resource, ids)
        self._usage.note_grant(unit.gpu.address for unit in units)
        snapshot = self._inventory.refresh()
        units = self._units(snapshot, resource, ids)
        for unit in units:
            unit.gpu.require_known()
            if not unit.healthy:
                raise Busy(f"{unit.gpu} is not available: {unit.gpu.why_not}")
        if snapshot.driver is None or any(unit.gpu.is_prebound for unit in units):
            return self._allotments.for_vm(resource, units)
        self._write_specs(snapshot)
        return self._allotments.for_container(units, snapshot.driver, self._settings.current)

    def _offer(self, snapshot: Snapshot) -> Offer:
        if not self._settings.is_known:
            return {}, []
        last, settings = self._last, self._settings.current
        if last[0] is not snapshot or last[1] is not settings:
            offer = build_resources(snapshot, settings, self._usage.holders)
            self._last = last = snapshot, settings, offer
        return last[2]

    def _units(self, snapshot: Snapshot, resource: str, ids: Sequence[str]) -> list[Unit]:
        offered = self._offer(snapshot)[0].get(resource, Resource({}))
        if unknown := [name for name in ids if name not in offered.units]:
            raise PluginError(f"there is no device {unknown[0]!r} any more; recreate the pod")
        if (
            len(ids) > 1
            and offered.replicated
            and self._settings.current.replication.one_per_container
        ):
            raise PluginError(
                f"{len(ids)} were requested, but a second replica gives no more of a GPU; ask for 1"
            )
        return list({offered.units[name].uuid: offered.units[name] for name in ids}.values())

    def _write_specs(self, snapshot: Snapshot) -> None:
        resources = self._offer(snapshot)[0].values()
        units = {unit.uuid: unit for resource in resources for unit in resource.units.values()}
        self._allotments.write_specs(units.values(), snapshot.driver, self._settings.current)


def _closeness(a: Unit, b: Unit) -> int:
    return closeness(a.gpu.card, a.gpu.nvlinks, b.gpu.card, b.gpu.nvlinks)
