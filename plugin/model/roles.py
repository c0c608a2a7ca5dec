"""The node configuration file: which role each GPU has."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct, structs

from plugin.model.document import Node, read_document
from plugin.model.errors import PluginError
from plugin.model.gpu import parse_address

PASSTHROUGH_MODES = ("prebound", "on-demand", "never")
DRA, DEVICE_PLUGIN = APIS = ("dra", "device-plugin")


class Role(Struct, frozen=True, omit_defaults=True):
    exclude: bool = False
    passthrough: str = "prebound"
    api: str = DRA
    mig: str = "static"
    shares: str = "disabled"
    """Or `memory`, `unlimited`, or a number."""

    @property
    def is_shared(self) -> bool:
        return self.shares != "disabled"


def parse_shares(text: str) -> str:
    if text.lower() in ("disabled", "memory", "unlimited"):
        return text.lower()
    if not re.fullmatch("[0-9]{1,6}", text) or int(text) == 0:
        raise ValueError("expected a number above 0, memory, unlimited or disabled")
    return str(int(text))


def _shares(node: Node) -> str:
    try:
        return parse_shares(node.text())
    except ValueError as error:
        node.fail(f"shares is {node.text()!r}: {error}")


_KEYS: dict[str, Callable[[Node], object]] = {
    "exclude": Node.boolean,
    "passthrough": lambda node: node.choice(PASSTHROUGH_MODES),
    "api": lambda node: node.choice(APIS),
    "mig": lambda node: node.choice(("static", "dynamic")),
    "shares": _shares,
}

_CLASHES: tuple[tuple[str, str, Callable[[Role], object]], ...] = (
    ("api", "passthrough", lambda r: r.api == DEVICE_PLUGIN and r.passthrough == "on-demand"),
    ("api", "mig", lambda r: r.api == DEVICE_PLUGIN and r.mig == "dynamic"),
    ("api", "shares", lambda r: r.api == DEVICE_PLUGIN and r.is_shared),
    ("shares", "passthrough", lambda r: r.is_shared and r.passthrough == "on-demand"),
)
"""Keys that exclude each other. Where flags set both, the second gives way."""


class Identity(Struct, frozen=True):
    """Everything that a selector can match."""

    address: str
    uuids: tuple[str, ...] = ()
    products: tuple[str, ...] = ()


class Selector(Struct, frozen=True):
    text: str
    place: str

    def matches(self, gpu: Identity) -> bool:
        if address := parse_address(self.text):
            return address == gpu.address
        text = self.text.lower()
        return (
            text == "*"
            or any(text == uuid.lower() for uuid in gpu.uuids)
            or any(fnmatchcase(product.lower(), text) for product in gpu.products)
        )


class Rule(Struct, frozen=True):
    selectors: tuple[Selector, ...]
    settings: dict[str, object]
    place: str


class NodeConfig(Struct, frozen=True):
    rules: tuple[Rule, ...] = ()

    def role_of(self, gpu: Identity, default: Role) -> Role:
        """Every rule that selects the GPU applies, and for each key the last one wins."""
        return _combine(
            [r for r in self.rules if any(s.matches(gpu) for s in r.selectors)], default
        )

    def check(self) -> None:
        """Raise for roles that conflict on a GPU that only one selector's text describes."""
        for text in (selector.text for rule in self.rules for selector in rule.selectors):
            self.role_of(Identity(parse_address(text) or "", (text,), (text,)), Role())

    def excludes_slot(self, address: str) -> bool:
        """Whether any card at this address is excluded, so that we need not ask what it is."""
        for rule in reversed([rule for rule in self.rules if "exclude" in rule.settings]):
            if any(selector.matches(Identity(address)) for selector in rule.selectors):
                return bool(rule.settings["exclude"])
            by_address = all(parse_address(selector.text) for selector in rule.selectors)
            if not rule.settings["exclude"] and not by_address:
                return False
        return False

    def unmatched(self, gpus: Collection[Identity]) -> list[Selector]:
        selectors = (selector for rule in self.rules for selector in rule.selectors)
        return [selector for selector in selectors if not any(map(selector.matches, gpus))]


def parse_node_config(data: bytes, source: str) -> NodeConfig:
    root = read_document(data, source)
    if root is None:  # Also what a file looks like while it is being written.
        raise PluginError(f"{source}: the file is empty; write `gpus: []` to set no roles")
    gpus = root.mapping(["gpus"]).get("gpus")
    return NodeConfig(tuple(map(_rule, gpus.items() if gpus else [])))


def _combine(rules: Sequence[Rule], default: Role) -> Role:
    """A node-wide flag passes over a GPU whose role it conflicts with. The file must not."""
    givers = {key: rule for rule in rules for key in rule.settings}
    role = structs.replace(default, **{key: rule.settings[key] for key, rule in givers.items()})
    for first, second, clashes in _CLASHES:
        if not clashes(role):
            continue
        if loser := next((key for key in (second, first) if key not in {*givers, "api"}), None):
            role = structs.replace(role, **{loser: getattr(Role(), loser)})
            continue
        source = givers[first].place if first in givers else "the command's default"
        raise PluginError(
            f"{givers[second].place}: `{second}: {getattr(role, second)}` conflicts with "
            f"`{first}: {getattr(role, first)}` from {source}; give a GPU only one of them"
        )
    return role


def _rule(node: Node) -> Rule:
    entries = node.mapping(["select", *_KEYS])
    select = entries.pop("select", None)
    if select is None or not select.items():
        node.fail("this entry has no `select`; give a PCI address, a UUID or a product pattern")
    settings = {key: _KEYS[key](value) for key, value in entries.items()}
    rule = Rule(tuple(map(_selector, select.items())), settings, node.place)
    _combine([rule], Role())
    return rule


def _selector(node: Node) -> Selector:
    text = node.text()
    if not text:
        node.fail("empty selector; give a PCI address, a UUID or a product pattern")
    if re.match(r"[0-9a-fA-F]+:", text) and not parse_address(text):
        node.fail(f"{text!r} is not a PCI address; write one such as 0000:4a:00.0, or a [list]")
    return Selector(text, node.place)
