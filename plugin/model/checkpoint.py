"""The Go driver's `checkpoint.json`, as far as a hand-over needs it."""

import json
import zlib
from typing import Any

import msgspec
from msgspec import Struct, field

from plugin.model.errors import PluginError


class _Device(Struct):
    name: str = field(name="DeviceName")
    cdi_ids: list[str] | None = field(default=None, name="CDIDeviceIDs")


class _Info(Struct):
    uuid: str = ""
    parent_uuid: str = field(default="", name="parentUUID")
    gi: int | None = field(default=None, name="giId")


class Prepared(Struct):
    device: _Device
    info: _Info = field(default_factory=_Info)
    concrete: _Info | None = None

    @property
    def uuid(self) -> str:
        """Its GPU's; before release 25.12, a MIG device has only its own."""
        return (self.concrete or self.info).parent_uuid or self.info.uuid


class _Entry(Struct):
    gpu: Prepared | None = None
    mig: Prepared | None = None
    vfio: Prepared | None = None


class _State(Struct):
    mps: str | None = field(default=None, name="mpsControlDaemonID")


class _Group(Struct, rename="camel"):
    devices: list[_Entry] | None = None
    config_state: _State = field(default_factory=_State)


class GoClaim(Struct, rename="camel"):
    status: dict[str, Any] = {}
    checkpoint_state: str = "PrepareCompleted"  # v1 lists no others.
    prepared_devices: list[_Group] | None = None

    def key(self, uid: str) -> str:
        """Tells this use of the claim from a later one, after a return to the Go driver."""
        return f"{uid}-{zlib.crc32(msgspec.json.encode(self.status)):08x}"

    def bare_status(self) -> dict[str, Any]:
        """Without the configuration, in which a later Go driver may have fields that we lack."""
        match self.status:
            case {"allocation": {"devices": {"results": results}}}:
                return self.status | {"allocation": {"devices": {"results": results}}}
        return self.status

    def devices(self) -> dict[str, tuple[Prepared, str | None]]:
        """Each by name, with the id of its MPS daemon."""
        return {
            prepared.device.name: (prepared, group.config_state.mps or None)
            for group in self.prepared_devices or ()
            for entry in group.devices or ()
            if (prepared := entry.gpu or entry.mig or entry.vfio)
        }


class Checkpoint(Struct):
    claims: dict[str, GoClaim] | None = field(default=None, name="preparedClaims")
    boot_id: str = field(default="", name="nodeBootID")
    intact: bool = True
    """Whether its checksum is right."""


def parse_checkpoint(data: bytes) -> Checkpoint:
    try:
        document = msgspec.json.decode(data, type=dict[str, Any])
        body = document.get("v2") or document.get("v1")
        checkpoint = msgspec.convert(body, Checkpoint)
        signed = document.get("v2") or {"checksum": document.get("checksum"), "v1": body}
        checkpoint.intact = signed.get("checksum") == checksum(signed | {"checksum": 0})
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PluginError(f"it is not a v1 or v2 checkpoint: {error}") from error
    return checkpoint


def checksum(value: object) -> int:
    """32-bit FNV-1a, over the way in which Go prints the bytes of its JSON for debugging."""
    escapes = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
    encoded = json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(escapes)
    state = 2166136261
    for byte in b"([]uint8)[%s]" % b" ".join(b"%d" % n for n in encoded.encode()):
        state = (state ^ byte) * 16777619 % 2**32
    return state
