"""The values that describe a GPU's MIG mode, profiles and instances."""

import re

from msgspec import Struct


class Profile(Struct, frozen=True):
    """A size of GPU instance that a GPU supports, and the slices at which one may start."""

    id: int
    name: str
    """Such as `1g.10gb+me`."""
    size: int
    """In memory slices."""
    starts: tuple[int, ...]
    capacity: dict[str, int]

    @property
    def has_graphics(self) -> bool:
        return "gfx" in re.split("[+,]", self.name)[1:]


class Placement(Struct, frozen=True):
    """A profile at one position among a GPU's memory slices."""

    profile: int
    start: int
    size: int

    def overlaps(self, other: "Placement") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


class Instance(Struct, frozen=True, omit_defaults=True):
    """A GPU instance. It can be handed out only if one compute instance spans all of it."""

    placement: Placement
    gi: int
    ci: int = 0
    uuid: str | None = None
    index: int = 0


class Mig(Struct, frozen=True, omit_defaults=True):
    """The MIG state of one GPU."""

    enabled: bool = False
    pending: bool = False
    """The mode after the next reset."""
    profiles: tuple[Profile, ...] = ()
    instances: tuple[Instance, ...] = ()

    @property
    def usable(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.uuid]

    def profile(self, placement: Placement) -> Profile:
        return next(profile for profile in self.profiles if profile.id == placement.profile)

    def instance_at(self, placement: Placement | None) -> Instance | None:
        return next((i for i in self.instances if i.placement == placement), None)
