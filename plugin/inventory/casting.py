"""Gives each GPU its role, and changes that only while the GPU is free."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from plugin.host.config_file import ConfigFile
from plugin.inventory.snapshot import Gpu
from plugin.model.device import vfio_uuid
from plugin.model.errors import PluginError
from plugin.model.roles import DRA, Identity, NodeConfig, Role
from plugin.runtime.status import Problem


class Casting:
    def __init__(
        self,
        file: ConfigFile[NodeConfig] | None,
        default: Role,
        in_use: Callable[[Gpu, Role], bool],
    ) -> None:
        self._file = file
        self._default = default
        self._in_use = in_use
        self._conflict: Problem | None = None
        self._config: NodeConfig | None = None
        """None while there is no configuration to go by."""
        self._last_good = NodeConfig()

    def watched_paths(self) -> list[str]:
        return [str(self._file.path)] if self._file else []

    def reload(self, gpus: Iterable[Gpu]) -> object:
        """Read the file again. The result differs whenever the file's meaning does."""
        config, self._conflict = self._file.current() if self._file else NodeConfig(), None
        try:
            for gpu in gpus if config and config.rules else ():
                assert config
                config.role_of(_identity(gpu), self._default)
        except PluginError as error:
            config, self._conflict = None, Problem("ConfigInvalid", str(error), blocking=True)
        self._config, self._last_good = config, config or self._last_good
        return self._config, self._conflict, self._file and self._file.problem

    def roles(self, gpu: Gpu, last: Role | None) -> tuple[Role, Role | None]:
        """The role in force, and the one that waits for the GPU to be free, if any."""
        try:
            wanted = self._config.role_of(_identity(gpu), self._default) if self._config else None
        except PluginError:  # NVML has just told what it is. The next look reports the conflict.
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

    def may_switch_any(self) -> bool:
        """A damaged record takes with it the UUID and name by which a rule selected its GPU."""
        modes = [rule.settings.get("passthrough") for rule in self._last_good.rules]
        return "on-demand" in (self._default.passthrough, *modes)

    def problems(self, gpus: Iterable[Gpu], *, settled: bool) -> Iterator[Problem]:
        yield from filter(None, [self._file and self._file.problem, self._conflict])
        if self._config and settled:
            for selector in self._config.unmatched(list(map(_identity, gpus))):
                message = f"{selector.place}: {selector.text!r} matches no GPU on this node"
                yield Problem("SelectorUnmatched", message)


def _identity(gpu: Gpu) -> Identity:
    card, facts = gpu.card, gpu.facts
    uuids = (vfio_uuid(card.address), facts.uuid if facts else None)
    products = (card.product, facts.product if facts else None)
    return Identity(card.address, tuple(filter(None, uuids)), tuple(filter(None, products)))
