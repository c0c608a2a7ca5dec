"""Converts what is remembered about a GPU to its format on disk, and back."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugin.model.changes import HardwareChange, Owner, UnknownChange
from plugin.model.claim_ref import ClaimRef
from plugin.model.device import DeviceType
from plugin.model.fault import Fault
from plugin.model.gpu import Facts
from plugin.model.roles import Role
from plugin.state.format import (
    FIRST_KINDS,
    ChangeRecord,
    ClaimRefRecord,
    FactsRecord,
    FaultRecord,
    GpuRecord,
    RoleRecord,
    StoredChange,
)

_COMMON_FIELDS = {*ChangeRecord.__struct_fields__, *HardwareChange.__struct_fields__}


class StoredGpu(Struct, frozen=True):
    """What is remembered about one GPU across restarts and reboots."""

    names: dict[DeviceType, str] = {}
    """Pinned to the PCI address, because minors move after a rebind or a reboot."""
    facts: Facts | None = None
    role: Role | None = None
    """The role in force, which a GPU keeps for as long as it is in use."""
    changes: tuple[HardwareChange, ...] = ()
    fault: Fault | None = None
    lost_in_boot: str | None = None
    """The boot in which an earlier record was damaged. That record may have told of a rebind."""
    unknown_leftovers: tuple[UnknownChange, ...] = ()
    """Unknown changes from earlier boots. They no longer affect the GPU, but are kept."""


def convert(value: object, target: Any) -> Any:
    """Copy between a working type and its record, where their fields have the same names."""
    return msgspec.convert(value, target, from_attributes=True)


def fault_to_record(fault: Fault) -> FaultRecord:
    record: FaultRecord = convert(fault, FaultRecord)
    return replace(record, on_probation=fault.clears_on_probe)


def fault_from_record(record: FaultRecord) -> Fault:
    fault: Fault = convert(record, Fault)
    return replace(fault, clears_on_probe=record.on_probation)


class GpuCodec:
    """Knows the kinds of change by their tags. It keeps any other as an `UnknownChange`."""

    def __init__(self, kinds: Iterable[type[HardwareChange]]) -> None:
        self._kinds: dict[str, type[HardwareChange]] = {}
        for kind in kinds:
            if self._kinds.setdefault(kind.kind, kind) is not kind:
                raise ValueError(f"two kinds of change have the tag {kind.kind!r}")
            if kind.spans_gpus and kind.key is HardwareChange.key:
                raise ValueError(f"{kind.__name__} spans GPUs, and so needs a key")
            if taken := set(kind.__struct_fields__) & {"claims", "other_owners", "failure"}:
                raise ValueError(f"{kind.__name__} cannot store a field named {taken.pop()!r}")

    def encode(self, gpu: StoredGpu) -> GpuRecord:
        changes = (*gpu.changes, *gpu.unknown_leftovers)
        return GpuRecord(
            names=convert(gpu.names, dict[str, str]),
            facts=convert(gpu.facts, FactsRecord | None),
            role=convert(gpu.role, RoleRecord | None),
            changes=tuple(_encode_change(c) for c in changes if is_first_kind(c)),
            later_changes=tuple(_encode_change(c) for c in changes if not is_first_kind(c)),
            verdict=fault_to_record(gpu.fault) if gpu.fault else None,
            lost_in_boot=gpu.lost_in_boot,
        )

    def decode(self, record: GpuRecord) -> StoredGpu:
        """Raises msgspec.ValidationError."""
        return StoredGpu(
            names=convert(record.names, dict[DeviceType, str]),
            facts=convert(record.facts, Facts | None),
            role=convert(record.role, Role | None),
            changes=tuple(map(self.decode_change, (*record.changes, *record.later_changes))),
            fault=fault_from_record(record.verdict) if record.verdict else None,
            lost_in_boot=record.lost_in_boot,
        )

    def decode_change(self, stored: StoredChange) -> HardwareChange:
        common = msgspec.convert(stored, ChangeRecord)
        owners = [Owner(ref.uid, convert(ref, ClaimRef)) for ref in common.claims]
        owners += map(Owner, common.other_owners)
        return replace(
            self._decode_fields(common.kind, stored),
            boot_id=common.boot_id,
            serial=common.serial,
            owners=tuple(owners),
            done=common.done,
            undo_error=common.failure,
        )

    def _decode_fields(self, tag: str, stored: StoredChange) -> HardwareChange:
        if kind := self._kinds.get(tag):
            with suppress(msgspec.ValidationError):  # A later release has given it another shape.
                return msgspec.convert(_without(stored, _COMMON_FIELDS), kind)
        fields = msgspec.json.encode(_without(stored, ChangeRecord.__struct_fields__))
        return UnknownChange(stored_kind=tag, stored_fields=fields.decode())


def is_first_kind(change: HardwareChange) -> bool:
    """Whether the first release knows its kind."""
    return not isinstance(change, UnknownChange) and change.kind in FIRST_KINDS


def _encode_change(change: HardwareChange) -> StoredChange:
    if isinstance(change, UnknownChange):
        tag, fields = change.stored_kind, msgspec.json.decode(change.stored_fields)
    else:
        tag, fields = change.kind, _without(msgspec.to_builtins(change), _COMMON_FIELDS)
    common = ChangeRecord(
        tag,
        change.boot_id,
        change.serial,
        claims=tuple(convert(o.claim, ClaimRefRecord) for o in change.owners if o.claim),
        other_owners=tuple(owner.id for owner in change.owners if not owner.claim),
        done=change.done,
        failure=change.undo_error,
    )
    return {**msgspec.to_builtins(common), **fields}


def _without(fields: StoredChange, names: Iterable[str]) -> StoredChange:
    left_out = set(names)
    return {name: value for name, value in fields.items() if name not in left_out}
