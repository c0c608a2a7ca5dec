"""Parses the parts of the Go driver's `checkpoint.json` that we need to adopt its claims."""

import json
import zlib
from typing import Any

import msgspec
from msgspec import Struct, field

from plugin.model.errors import PluginError


class _Device(Struct):
    """The name and CDI ids that the Go driver gave the kubelet for a device."""

    name: str = field(name="DeviceName")
    cdi_ids: list[str] | None = field(default=None, name="CDIDeviceIDs")


class _Info(Struct):
    """The UUIDs of a device and, for a MIG device, the id of its GPU instance."""

    uuid: str = ""
    parent_uuid: str = field(default="", name="parentUUID")
    gi: int | None = field(default=None, name="giId")


class Prepared(Struct):
    """A device that the Go driver has prepared."""

    device: _Device
    info: _Info = field(default_factory=_Info)
    concrete: _Info | None = None

    @property
    def uuid(self) -> str:
        """The UUID of the whole GPU. Before release 25.12, a MIG device records only its own."""
        return (self.concrete or self.info).parent_uuid or self.info.uuid


class _Entry(Struct):
    """A prepared device, under the key that names its type."""

    gpu: Prepared | None = None
    mig: Prepared | None = None
    vfio: Prepared | None = None


class _State(Struct):
    """What the Go driver set up for a group of devices: an MPS daemon, if any."""

    mps: str | None = field(default=None, name="mpsControlDaemonID")


class _Group(Struct, rename="camel"):
    """The devices of a claim that share one configuration."""

    devices: list[_Entry] | None = None
    config_state: _State = field(default_factory=_State)


class GoClaim(Struct, rename="camel"):
    """One claim in the Go driver's checkpoint."""

    status: dict[str, Any] = {}
    checkpoint_state: str = "PrepareCompleted"  # v1 lists no others.
    prepared_devices: list[_Group] | None = None

    def key(self, uid: str) -> str:
        """Return an id for this allocation, which differs if the Go driver prepares it anew."""
        return f"{uid}-{zlib.crc32(msgspec.json.encode(self.status)):08x}"

    def bare_status(self) -> dict[str, Any]:
        """Return the status without its configuration, which may have fields unknown to us."""
        match self.status:
            case {"allocation": {"devices": {"results": results}}}:
                return self.status | {"allocation": {"devices": {"results": results}}}
        return self.status

    def devices(self) -> dict[str, tuple[Prepared, str | None]]:
        """Return each prepared device by name, with the id of its MPS daemon."""
        return {
            prepared.device.name: (prepared, group.config_state.mps or None)
            for group in self.prepared_devices or ()
            for entry in group.devices or ()
            if (prepared := entry.gpu or entry.mig or entry.vfio)
        }


class Checkpoint(Struct):
    """The Go driver's record of its prepared claims."""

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
    """Compute the Go driver's checksum: 32-bit FNV-1a over a debug print of the JSON's bytes."""
    escapes = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
    encoded = json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(escapes)
    state = 2166136261
    for byte in b"([]uint8)[%s]" % b" ".join(b"%d" % n for n in encoded.encode()):
        state = (state ^ byte) * 16777619 % 2**32
    return state
