"""A change that the plugin has made to hardware, and who uses it."""

from typing import ClassVar

from msgspec import Struct

from plugin.compat import old_names
from plugin.model.claim_ref import ClaimRef
from plugin.model.mig import Placement

__getattr__ = old_names(__name__)


class Owner(Struct, frozen=True):
    """A user of a change: a claim, or a part of the plugin such as `device-plugin/mps`."""

    id: str
    """A claim's UID. Any other id has a slash, which no UID has."""
    claim: ClaimRef | None = None

    def __str__(self) -> str:
        return f"claim {self.claim}" if self.claim else self.id


class HardwareChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of every kind of change. A step adds the fields that its undo needs.

    Those fields are stored under their own names. The ones below belong to the change log.
    """

    kind: ClassVar[str]
    """Its tag on disk. Once released, it never changes."""
    spans_gpus: ClassVar[bool] = False
    """Whether it is one change for all the GPUs that record its key, and so is undone once."""
    outlives_boot: ClassVar[bool] = False
    """Whether it leaves something to undo after a reboot."""
    unbinds_gpu: ClassVar[bool] = False
    """Whether it takes the GPU from the nvidia driver, and so out of NVML's reach."""
    enables_mig: ClassVar[bool] = False
    """Whether it is why the GPU is in MIG mode."""

    boot_id: str = ""
    serial: int = 0
    """The `Binding.serial` at the time. The driver forgets settings when the binding ends."""
    owners: tuple[Owner, ...] = ()
    done: bool = False
    """False while it is only an intent, which may have been carried out in part."""
    undo_error: str = ""
    """Why its undo has not finished. The GPU is withdrawn meanwhile."""

    @property
    def key(self) -> object:
        """Tells it from others of its kind on its GPU, or on the node if it spans GPUs."""
        return None

    @property
    def undo_action(self) -> str:
        """What its undo does, such as "turn MIG mode off"."""
        raise NotImplementedError

    @property
    def mig_placement(self) -> Placement | None:
        """The MIG instance that it created, if any."""
        return None

    def allows_other_claim(self, placement: Placement | None, *, shared: bool) -> bool:
        """Whether a claim that does not own it may use the GPU too.

        By default one for a MIG instance or a share may, and one for the whole GPU may not.
        """
        return placement is not None or shared

    @property
    def identity(self) -> tuple[type, object]:
        return type(self), self.key

    @property
    def awaits_undo(self) -> bool:
        """With no owner left, it must be undone before its GPU serves anyone new."""
        return not self.owners

    def is_owned_by(self, owner_id: str) -> bool:
        return any(owner.id == owner_id for owner in self.owners)


class UnknownChange(HardwareChange, frozen=True):
    """A change that a later release recorded. It is kept as it is, and never undone here."""

    stored_kind: str
    stored_fields: str
    """As JSON."""

    @property
    def key(self) -> object:
        return self.stored_kind, self.stored_fields

    @property
    def undo_action(self) -> str:
        return f"undo a change of the kind {self.stored_kind!r}"
