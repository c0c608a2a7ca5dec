"""Parses the node configuration file, and works out the role that it gives each GPU."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct, structs

from plugin.config.document import Node, read_document
from plugin.config.selector_text import (
    ADDRESS_START,
    find_mistake,
    find_warning,
    parse_uuid,
    split_selectors,
)
from plugin.model.errors import PluginError
from plugin.model.gpu import parse_address
from plugin.model.roles import APIS, DEVICE_PLUGIN, PASSTHROUGH_MODES, Role


def parse_shares(text: str) -> str:
    if text.lower() in ("disabled", "memory", "unlimited"):
        return text.lower()
    if not re.fullmatch("[0-9]{1,6}", text) or int(text) == 0:
        raise ValueError("expected a number above 0, memory, unlimited or disabled")
    return str(int(text))


def _shares(node: Node) -> str:
    try:
        return parse_shares(node.text().removesuffix(".0"))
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
"""Keys that exclude each other. If flags set both, the second is ignored."""


class Identity(Struct, frozen=True):
    """The address, UUIDs and product names by which a selector can match one GPU."""

    address: str
    uuids: tuple[str, ...] = ()
    products: tuple[str, ...] = ()


class Selector(Struct, frozen=True):
    """One PCI address, UUID or product pattern from `select:`, with its position in the file."""

    text: str
    place: str

    @property
    def mistake(self) -> str | None:
        """Why it can match no GPU on any node, and what to write instead; None if it may match."""
        return find_mistake(self.text)

    def matches(self, gpu: Identity) -> bool:
        if address := parse_address(self.text):
            return address == gpu.address
        if digits := parse_uuid(self.text):
            return digits in map(parse_uuid, gpu.uuids)
        text = self.text.lower()
        return (
            text == "*"
            or any(text == uuid.lower() for uuid in gpu.uuids)
            or any(_matches_product(text, product.lower()) for product in gpu.products)
        )


def _matches_product(text: str, product: str) -> bool:
    # Names from the PCI ID database have brackets, which a pattern reads as a set of characters.
    # The node label nvidia.com/gpu.product has dashes in place of spaces.
    return text in (product, product.replace(" ", "-")) or fnmatchcase(product, text)


class Rule(Struct, frozen=True):
    """One entry under `gpus:`, with its selectors and the role keys that it sets."""

    selectors: tuple[Selector, ...]
    settings: dict[str, object]
    place: str


class NodeConfig(Struct, frozen=True):
    """The parsed node configuration file."""

    rules: tuple[Rule, ...] = ()

    @property
    def selectors(self) -> list[Selector]:
        return [selector for rule in self.rules for selector in rule.selectors]

    def selector_errors(self) -> list[str]:
        """Describe each selector that can never match.

        These fail `gpu-dra validate`, but not the load of the file: a node whose other entries
        work must stay ready after an upgrade. The daemon reports them as unmatched.
        """
        return [f"{s.place}: {s.mistake}" for s in self.selectors if s.mistake]

    def selector_warnings(self) -> list[str]:
        """Describe each selector that is valid, but unlikely to match."""
        return [f"{s.place}: {text}" for s in self.selectors if (text := find_warning(s.text))]

    def role_of(self, gpu: Identity, default: Role) -> Role:
        """Every rule that selects the GPU applies, and for each key the last one wins."""
        return _combine(
            [r for r in self.rules if any(s.matches(gpu) for s in r.selectors)], default
        )

    def check(self) -> None:
        """Raise for the conflicts between roles that show without knowing the node's GPUs.

        Each selector is tried as a GPU whose address, UUID and product name are that selector's
        text.
        """
        for text in (selector.text for selector in self.selectors):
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
        return [selector for selector in self.selectors if not any(map(selector.matches, gpus))]


def parse_node_config(data: bytes, source: str) -> NodeConfig:
    root = read_document(data, source)
    if root is None:  # Also what a file looks like while it is being written.
        raise PluginError(f"{source}: the file is empty; write `gpus: []` to set no roles")
    gpus = root.mapping(["gpus"]).get("gpus")
    if gpus is None:
        return NodeConfig()
    return NodeConfig(tuple(map(_rule, gpus.items())))


def _combine(rules: Sequence[Rule], default: Role) -> Role:
    """Apply the rules to the default role.

    A node-wide flag that conflicts with the result is ignored for this GPU. A conflict within the
    file, or with the default API, is an error.
    """
    set_by = {key: rule for rule in rules for key in rule.settings}
    role = structs.replace(default, **{key: rule.settings[key] for key, rule in set_by.items()})
    for first, second, clashes in _CLASHES:
        if not clashes(role):
            continue
        from_flags = [key for key in (second, first) if key not in set_by and key != "api"]
        if from_flags:
            ignored = from_flags[0]
            role = structs.replace(role, **{ignored: getattr(Role(), ignored)})
            continue
        source = set_by[first].place if first in set_by else "the command's default"
        raise _conflict(role, first, source, second, set_by[second].place)
    return role


def _rule(node: Node) -> Rule:
    entries = node.mapping(["select", *_KEYS])
    select = entries.pop("select", None)
    if select is None or not select.items():
        node.fail("this entry has no `select`; give a PCI address, a UUID or a product pattern")
    settings = {key: _KEYS[key](value) for key, value in entries.items()}
    selectors = tuple(selector for item in select.items() for selector in _selectors(item))
    rule = Rule(selectors, settings, node.place)
    _check_conflicts(rule)
    return rule


def _check_conflicts(rule: Rule) -> None:
    """Raise if the keys of one entry conflict with each other."""
    role = structs.replace(Role(), **rule.settings)
    for first, second, clashes in _CLASHES:
        if clashes(role):
            raise _conflict(role, first, rule.place, second, rule.place)


def _conflict(
    role: Role, first: str, first_source: str, second: str, second_place: str
) -> PluginError:
    return PluginError(
        f"{second_place}: `{second}: {getattr(role, second)}` conflicts with "
        f"`{first}: {getattr(role, first)}` from {first_source}; give a GPU only one of them"
    )


def _selectors(node: Node) -> list[Selector]:
    if not node.literal():
        node.fail("empty selector; give a PCI address, a UUID or a product pattern")
    texts = split_selectors(node.text()) or [node.literal()]
    selectors = [Selector(text, node.place) for text in texts]
    if ADDRESS_START.match(node.literal()):  # No release has loaded a bad value that starts so.
        for selector in selectors:
            if selector.mistake:
                node.fail(selector.mistake)
    return selectors
