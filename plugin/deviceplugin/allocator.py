"""Chooses and grants units of a device-plugin resource."""

from collections.abc import Sequence

from plugin.config.settings import DevicePluginSettings
from plugin.deviceplugin.resources import Resource, Unit, list_resources, start_problems
from plugin.deviceplugin.responses import ContainerResponse, ResponseBuilder
from plugin.host.driver import stamp
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import Snapshot
from plugin.inventory.usage import Usage
from plugin.model.errors import Busy, PluginError
from plugin.model.topology import choose_replicas, closeness, closest_group
from plugin.runtime.status import Problem
from plugin.runtime.timing import Deadline


class Allocator:
    """Answers GetPreferredAllocation and Allocate from the current snapshot."""

    def __init__(self, inventory: Inventory, usage: Usage, responses: ResponseBuilder) -> None:
        self._inventory = inventory
        self._usage = usage
        self._responses = responses
        self._listed: tuple[Snapshot | None, dict[str, Resource]] = None, {}
        self._specs_are_of: object = None

    def offer(self) -> tuple[dict[str, Resource], list[Problem]]:
        snapshot = self._inventory.snapshot
        resources = self._resources(snapshot)
        return resources, list(start_problems(snapshot, resources))

    def update_specs(self) -> None:
        """Write the CDI specs again if the node, or their folder, has changed."""
        snapshot = self._inventory.snapshot
        # An incomplete one would have each restart of ours take GPUs out for a moment.
        if (settings := snapshot.device_plugin) is None or not snapshot.is_complete:
            return
        if self._specs_are_of != (snapshot, stamp(str(settings.cdi_root))):
            self._write_specs(snapshot)
            self._specs_are_of = snapshot, stamp(str(settings.cdi_root))

    def prefer(
        self, resource: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        snapshot = self._inventory.snapshot
        offered = self._resources(snapshot).get(resource, Resource({}))
        units = offered.units
        usable = [name for name in available if name in units and units[name].healthy]
        if not units.keys() >= set(required):
            return list(required)  # Allocate will say what is wrong with them.
        if offered.replicated or any(unit.instance for unit in units.values()):
            parents = {n: u.uuid if offered.replicated else u.gpu.address for n, u in units.items()}
            packed = _settings(snapshot).shared_devices_allocation_policy == "packed"
            return choose_replicas(parents, usable, required, size, packed=packed)
        return closest_group(usable, required, size, lambda a, b: _closeness(units[a], units[b]))

    def allocate(self, resource: str, ids: Sequence[str], deadline: Deadline) -> ContainerResponse:
        # The grant is noted before a new scan. So either a change of role sees the grant and
        # waits, or this call sees the change.
        units = self._units(self._inventory.snapshot, resource, ids)
        self._usage.note_grant(unit.gpu.address for unit in units)
        snapshot = self._inventory.scan(deadline)
        units = self._units(snapshot, resource, ids)
        for unit in units:
            unit.gpu.require_answer()
            if not unit.healthy:
                raise Busy(f"{unit.gpu} is not available: {unit.gpu.availability.message}")
        if snapshot.driver is None or any(unit.gpu.is_prebound for unit in units):
            return self._responses.for_vm(resource, units)
        self._write_specs(snapshot)
        return self._responses.for_container(units, snapshot.driver, _settings(snapshot))

    def _resources(self, snapshot: Snapshot) -> dict[str, Resource]:
        listed_from, resources = self._listed
        if listed_from is not snapshot:
            resources = list_resources(snapshot)
            self._listed = snapshot, resources
        return resources

    def _units(self, snapshot: Snapshot, resource: str, ids: Sequence[str]) -> list[Unit]:
        offered = self._resources(snapshot).get(resource, Resource({}))
        if unknown := [name for name in ids if name not in offered.units]:
            raise PluginError(f"there is no device {unknown[0]!r} any more; recreate the pod")
        if (
            len(ids) > 1
            and offered.replicated
            and _settings(snapshot).replication.one_per_container
        ):
            raise PluginError(
                f"{len(ids)} were requested, but a second replica gives no more of a GPU; ask for 1"
            )
        return list({offered.units[name].uuid: offered.units[name] for name in ids}.values())

    def _write_specs(self, snapshot: Snapshot) -> None:
        resources = self._resources(snapshot).values()
        units = {unit.uuid: unit for resource in resources for unit in resource.units.values()}
        self._responses.write_specs(units.values(), snapshot.driver, _settings(snapshot))


def _settings(snapshot: Snapshot) -> DevicePluginSettings:
    if snapshot.device_plugin is None:
        raise Busy("the device plugin's configuration file cannot be used; see the node's status")
    return snapshot.device_plugin


def _closeness(a: Unit, b: Unit) -> int:
    return closeness(a.gpu.card, a.gpu.nvlinks, b.gpu.card, b.gpu.nvlinks)
