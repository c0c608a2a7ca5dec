"""What we have changed about a GPU, with all that is needed to put it back."""

from msgspec import Struct

from plugin.model.claim import ClaimRef
from plugin.model.mig import Placement


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True, tag_field="kind"):
    """It is on disk before the hardware is touched."""

    boot_id: str = ""
    serial: int = 0
    """The GPU's binding at the time. The driver forgets its settings when that ends."""
    claims: tuple[ClaimRef, ...] = ()
    """Its users. With none it is a debt, which must be undone before the GPU serves anyone new."""
    done: bool = False
    failure: str = ""
    """Why the undo has not finished. The GPU is withdrawn meanwhile."""

    @property
    def key(self) -> object:
        """A GPU has at most one change with each key."""
        return type(self)

    @property
    def undoing(self) -> str:
        """What its undo does, in words."""
        raise NotImplementedError

    def belongs_to(self, uid: str) -> bool:
        return any(claim.uid == uid for claim in self.claims)


class Move(Struct, frozen=True):
    """One PCI function: where it was found, and where we take it."""

    address: str
    driver: str
    override: str | None
    target: str


class Switch(Change, frozen=True):
    """The GPU was moved to VFIO."""

    moves: tuple[Move, ...]
    persistence: bool
    """Whether persistence mode was on."""
    legacy_persistence: bool = False
    """Whether that was by the kernel's flag, and not through nvidia-persistenced."""

    @property
    def undoing(self) -> str:
        binds = ", ".join(f"{move.address} to {move.driver}" for move in reversed(self.moves))
        return f"bind {binds}" + ", and turn persistence on" * self.persistence


class MigMode(Change, frozen=True):
    """MIG mode was off, and we turned it on."""

    @property
    def undoing(self) -> str:
        return "turn MIG mode off"


class Partition(Change, frozen=True):
    """We created a MIG instance."""

    placement: Placement
    gi: int | None = None

    @property
    def key(self) -> object:
        return self.placement

    @property
    def undoing(self) -> str:
        return f"destroy the MIG instance at memory slice {self.placement.start}"


class Setting(Change, frozen=True):
    """We set the time slice or the compute mode."""

    name: str
    before: str
    value: str

    @property
    def key(self) -> object:
        return self.name

    @property
    def undoing(self) -> str:
        return f"set the {self.name} back to {self.before}"


class MpsDaemon(Change, frozen=True):
    """We started an MPS control daemon. Each GPU that it serves has this record."""

    id: str
    namespace: str | None = None
    """That of its Deployment, if it has one."""

    @property
    def key(self) -> object:
        return self.id

    @property
    def undoing(self) -> str:
        return f"stop the MPS daemon {self.id}"


AnyChange = Switch | MigMode | Partition | Setting | MpsDaemon
