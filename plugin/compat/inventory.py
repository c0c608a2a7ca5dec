"""The old `Gpu` class and the old functions that list its offer, on top of the current ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from plugin.compat.stored_types import Change, Switch, Verdict
from plugin.config.settings import Settings
from plugin.deviceplugin.resources import Resource, list_resources, start_problems
from plugin.dra import slices
from plugin.inventory.availability import Circumstances, decide_availability
from plugin.inventory.snapshot import GpuSnapshot, NvmlState, Snapshot
from plugin.kube.api import Json
from plugin.model import DRIVER_NAME
from plugin.model.availability import Availability, Reason, State
from plugin.model.device import Device, DeviceType
from plugin.model.gpu import NVIDIA_DRIVER, Binding, Card, Facts
from plugin.model.iommu import Function
from plugin.model.roles import DEVICE_PLUGIN, Role
from plugin.runtime.status import Problem

_REPORTED = (Reason.HELD_BY_POD, Reason.NO_MIG_INSTANCES, Reason.MIG_LAYOUT_DIFFERS)


class Gpu(Struct, frozen=True):
    """Now `GpuSnapshot`, whose attributes it also has, so that it can stand in for one."""

    card: Card
    binding: Binding
    role: Role
    names: dict[DeviceType, str]
    facts: Facts | None = None
    pending: bool = False
    changes: tuple[Change, ...] = ()
    verdict: Verdict | None = None
    neighbours: tuple[Function, ...] = ()
    obstacle: str = ""
    devices: tuple[Device, ...] = ()
    reason: str = ""
    withheld: str = ""
    pods: tuple[str, ...] = ()
    next_role: Role | None = None

    @property
    def switch(self) -> Switch | None:
        return next((change for change in self.changes if isinstance(change, Switch)), None)

    @property
    def why_not(self) -> str:
        return str(self.verdict or self.reason or self.withheld)

    def require_known(self) -> None:
        self.upgraded().require_answer()

    def device(self, name: str) -> Device:
        return self.upgraded().require_device(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.upgraded(), name)

    def __str__(self) -> str:
        return str(self.upgraded())

    def upgraded(self) -> GpuSnapshot:
        nvml = NvmlState.NOT_ASKED
        if self.pending:
            nvml = NvmlState.REPEAT_QUERY
        elif self.facts and self.binding.driver == NVIDIA_DRIVER:
            nvml = NvmlState.ANSWERED
        availability = Availability()
        if self.why_not:
            state = State.UNUSABLE if self.reason else State.WITHHELD
            reason = Reason.UNHEALTHY if self.verdict else Reason.NVML_FAILED
            availability = Availability(state, reason, self.why_not)
        return GpuSnapshot(
            self.card,
            self.binding,
            self.role,
            self.names,
            self.facts,
            nvml,
            changes=tuple(change.upgraded() for change in self.changes),
            fault=self.verdict.upgraded() if self.verdict else None,
            neighbours=self.neighbours,
            obstacle=self.obstacle,
            pods=self.pods,
            next_role=self.next_role,
            devices=self.devices,
            availability=availability,
        )


def build_resources(
    snapshot: Snapshot, settings: Settings, holders: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Resource], list[Problem]]:
    gpus: dict[str, Any] = dict(snapshot.gpus)
    upgraded = [gpu.upgraded() for gpu in gpus.values()]
    problems = []
    for gpu in decide_availability(upgraded, Circumstances(settings, holders=holders)):
        if gpu.role.api == DEVICE_PLUGIN and gpu.availability.reason in _REPORTED:
            why = gpu.availability.message
            gpus[gpu.address] = replace(gpus[gpu.address], withheld=why)
            problems.append(Problem("GpuUnavailable", f"{gpu} is not on offer: {why}"))
    snapshot = replace(snapshot, gpus=gpus, device_plugin=settings)
    resources = list_resources(snapshot)
    return resources, [*problems, *start_problems(snapshot, resources)]


def build_slices(
    devices: Sequence[Device], node: str, version: str, features: slices.Features
) -> dict[str, Json]:
    listed = [device.for_slice() for device in devices]
    return slices.build_slices(listed, DRIVER_NAME, node, version, features)


def slice_name(index: int, node: str) -> str:
    return slices.slice_name(index, DRIVER_NAME, node)
