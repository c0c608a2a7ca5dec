"""The structures of a CDI spec file, limited to the fields that we write."""

import re

import msgspec
from msgspec import Struct

# The lowest version with `hostPath` on nodes and names that start with a digit. A runtime rejects
# any version newer than it knows, so nothing here may need more.
VERSION = "0.5.0"

_KIND = re.compile(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?/[A-Za-z]([\w-]*[A-Za-z0-9])?", re.ASCII)
_NAME = re.compile(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", re.ASCII)


class _Part(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The base of every CDI structure: camelCase keys, with defaults left out."""


class DeviceNode(_Part, frozen=True):
    """A device file to create in the container.

    With no major number, the runtime reads it from `host_path` as each container starts.
    """

    path: str
    host_path: str
    type: str | None = None
    major: int | None = None
    minor: int | None = None
    file_mode: int | None = None


class Mount(_Part, frozen=True):
    """A bind mount from the host into the container."""

    host_path: str
    container_path: str
    options: tuple[str, ...]


class Hook(_Part, frozen=True):
    """A program that the runtime runs on the host as it creates the container."""

    hook_name: str
    path: str
    args: tuple[str, ...]
    env: tuple[str, ...] = ()


class Edits(_Part, frozen=True):
    """Changes to a container: variables, device nodes, mounts and hooks."""

    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()

    def __add__(self, other: "Edits") -> "Edits":
        return Edits(
            self.env + other.env,
            self.device_nodes + other.device_nodes,
            self.mounts + other.mounts,
            self.hooks + other.hooks,
        )


class Device(_Part, frozen=True):
    """A named CDI device, with the edits that a container gets for it."""

    name: str
    container_edits: Edits

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} is not a valid CDI device name")
        if self.container_edits == Edits():
            raise ValueError(f"CDI device {self.name} has no edits")


class Spec(_Part, frozen=True):
    """One CDI spec file.

    `container_edits` apply to a container that gets any of the devices.
    """

    cdi_version: str
    kind: str
    devices: tuple[Device, ...]
    container_edits: Edits = Edits()

    def __post_init__(self) -> None:
        if not _KIND.fullmatch(self.kind):
            raise ValueError(f"{self.kind!r} is not a valid CDI kind")
        if not self.devices or len({device.name for device in self.devices}) < len(self.devices):
            raise ValueError("a CDI spec needs one or more devices with distinct names")

    def encode(self) -> bytes:
        return msgspec.json.encode(self)
