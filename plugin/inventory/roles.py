"""Gives each GPU its role, and changes that only while the GPU is free."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from plugin.config.node_config import Identity, NodeConfig
from plugin.config.watched_file import Content, WatchedFile
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.inventory.usage import Usage
from plugin.model.device import vfio_uuid
from plugin.model.errors import PluginError
from plugin.model.roles import DEVICE_PLUGIN, DRA, Role
from plugin.runtime.status import Problem


class RoleResolver:
    """Applies the node configuration to the GPUs. It runs in the scan thread."""

    def __init__(
        self,
        file: WatchedFile[NodeConfig] | None,
        default: Role,
        usage: Usage,
        is_claimed: Callable[[str], bool],
    ) -> None:
        self._file = file
        self._default = default
        self._usage = usage
        self._is_claimed = is_claimed
        self._problems: list[Problem] = []
        self._config: NodeConfig | None = None
        """None while there is no configuration to go by."""
        self._last_good = NodeConfig()

    def reload(self, gpus: Iterable[GpuSnapshot]) -> object:
        """Take the file's latest content. The result differs whenever its meaning does."""
        content = self._file.content if self._file else Content(NodeConfig())
        self._config = content.value
        self._problems = [content.problem] if content.problem else []
        if self._config and (conflict := self._conflict(self._config, gpus)):
            self._config = None
            self._problems.append(Problem("ConfigInvalid", conflict, blocking=True))
        self._last_good = self._config or self._last_good
        return self._config, self._problems

    def resolve(self, gpu: GpuSnapshot, last: Role | None) -> tuple[Role, Role | None]:
        """The role in force, and the one that waits for the GPU to be free, if any."""
        try:
            wanted = self._config.role_of(_identity(gpu), self._default) if self._config else None
        except PluginError:  # NVML has just told what it is. The next scan reports the conflict.
            wanted = None
        if wanted is None:
            return last or Role(exclude=True), None
        if last and not last.exclude and wanted != last and self._in_use(gpu, last):
            return last, wanted
        # A claim of the Go driver's may hold a GPU that we have never served through DRA.
        served = replace(wanted, exclude=False, api=DRA)
        if served != wanted and self._in_use(gpu, served):
            return served, wanted
        return wanted, None

    def excludes_slot(self, address: str) -> bool:
        return self._last_good.excludes_slot(address)

    def may_rebind_any(self) -> bool:
        """Whether any GPU may be on-demand. A damaged record no longer tells which rules match."""
        modes = [rule.settings.get("passthrough") for rule in self._last_good.rules]
        return "on-demand" in (self._default.passthrough, *modes)

    def problems(self, snapshot: Snapshot) -> Iterator[Problem]:
        yield from self._problems
        if self._config and snapshot.is_complete:
            for selector in self._config.unmatched(list(map(_identity, snapshot.gpus.values()))):
                cause = selector.mistake or f"{selector.text!r} matches no GPU on this node"
                yield Problem("SelectorUnmatched", f"{selector.place}: {cause}")

    def _in_use(self, gpu: GpuSnapshot, role: Role) -> bool:
        """Whether anyone has the GPU through the API of that role."""
        if role.is_served_by(DEVICE_PLUGIN):
            return self._usage.may_be_used(gpu)
        # A change that another part of the plugin owns does not draw its GPU to DRA.
        for change in gpu.changes:
            if change.awaits_undo or any(owner.claim for owner in change.owners):
                return True
        return self._is_claimed(gpu.address)

    def _conflict(self, config: NodeConfig, gpus: Iterable[GpuSnapshot]) -> str:
        """Why the rules give one of these GPUs roles that exclude each other; empty if none."""
        if not config.rules:
            return ""
        for gpu in gpus:
            try:
                config.role_of(_identity(gpu), self._default)
            except PluginError as error:
                return str(error)
        return ""


def _identity(gpu: GpuSnapshot) -> Identity:
    card, facts = gpu.card, gpu.facts
    uuids = (vfio_uuid(card.address), facts.uuid if facts else None)
    products = (card.product, facts.product if facts else None)
    return Identity(card.address, tuple(filter(None, uuids)), tuple(filter(None, products)))
