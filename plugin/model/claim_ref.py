"""A ResourceClaim's identity, whichever driver it is for."""

import re

from msgspec import Struct

from plugin.model.errors import PluginError

UNKNOWN = "unknown"
"""The namespace and name of a claim of which only the UID is known."""

_UID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,126}[A-Za-z0-9])?")
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


def is_safe_uid(uid: str) -> bool:
    """Whether the UID can be part of a file name and of a CDI device name."""
    return _UID.fullmatch(uid) is not None


def require_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise PluginError(
            f"{what} {name!r} is not a valid Kubernetes name; use lower-case letters, digits and -"
        )


class ClaimRef(Struct, frozen=True):
    """A claim as the kubelet names it."""

    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.is_named else self.uid

    @property
    def is_named(self) -> bool:
        return (self.namespace, self.name) != (UNKNOWN, UNKNOWN)

    def validate(self) -> None:
        """All three parts end up in paths or URLs."""
        require_name("the namespace", self.namespace)
        require_name("the claim name", self.name)
        if not is_safe_uid(self.uid):
            raise PluginError(f"the UID {self.uid!r} is unfit for a file name; recreate the claim")
