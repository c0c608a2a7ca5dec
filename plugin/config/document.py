"""Reads YAML or JSON as people type it, and keeps each value's position for error messages.

Scalars stay text until the reader says what it expects. YAML 1.1 would otherwise turn the PCI
address `0000:01:00.0` into the number 60.
"""

import codecs
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

import yaml

from plugin.model.errors import PluginError

MAX_BYTES = 1024 * 1024
_MAX_NODES = 100_000
_NODE_BYTES = 64
_MAX_DEPTH = 64
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
QUOTES = f"{_CURLY_QUOTES}\"'"


def plain_characters(text: str) -> str:
    """Undo typesetting: replace Unicode dashes and wide forms, and drop invisible characters."""
    characters = []
    for character in unicodedata.normalize("NFKC", text):
        category = unicodedata.category(character)
        if category == "Pd" or character == "\N{MINUS SIGN}":
            characters.append("-")
        elif category != "Cf":
            characters.append(character)
    return "".join(characters)


@dataclass(frozen=True)
class Node:
    """One value of a document, with methods that read it as a type or fail at its position."""

    source: str
    _node: yaml.Node

    @property
    def place(self) -> str:
        mark = self._node.start_mark
        return f"{self.source}:{mark.line + 1}:{mark.column + 1}"

    @property
    def is_null(self) -> bool:
        plain = isinstance(self._node, yaml.ScalarNode) and not self._node.style
        return plain and self._node.value in ("", "~", "null", "Null", "NULL")

    @property
    def is_blank(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode) and not self.text()

    def fail(self, message: str) -> NoReturn:
        raise PluginError(f"{self.place}: {message}")

    def mapping(self, keys: Collection[str] | None = None) -> dict[str, "Node"]:
        """Return a mapping's entries. If `keys` is given, any other key is an error."""
        return self._entries(keys, Node.text)

    def _entries(
        self, keys: Collection[str] | None, read_key: Callable[["Node"], str]
    ) -> dict[str, "Node"]:
        if self.is_null:
            return {}
        if not isinstance(self._node, yaml.MappingNode):
            self.fail("expected `key: value` entries")
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for pair in self._node.value:
            key, value = (Node(self.source, node) for node in pair)
            name = read_key(key)
            if name == "<<":
                for other in value.items():
                    merged = other._entries(keys, read_key) | merged
            elif name in entries:
                key.fail(f"{name!r} is given twice; keep one")
            elif keys is not None and name not in keys:
                key.fail(f"unknown key {name!r}; use {', '.join(keys)}")
            else:
                entries[name] = value
        return merged | entries

    def items(self) -> list["Node"]:
        """A list's items. A single value counts as a list of one."""
        if isinstance(self._node, yaml.SequenceNode):
            return [Node(self.source, item) for item in self._node.value]
        return [] if self.is_null else [self]

    def value(self) -> object:
        """Return the plain Python value that kubectl would send, by the rules of YAML 1.1."""
        if isinstance(self._node, yaml.MappingNode):
            return {key: node.value() for key, node in self._entries(None, Node.literal).items()}
        if isinstance(self._node, yaml.SequenceNode):
            return [node.value() for node in self.items()]
        text = self._scalar()
        if self.is_null:
            return None
        if getattr(self._node, "style", None):
            return text
        if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
            return int(text)
        if re.fullmatch(r"[-+]?[0-9]{1,18}\.[0-9]{0,18}", text):
            return int(float(text)) if float(text).is_integer() else float(text)
        return _BOOLEANS.get(text.lower(), text)

    def text(self) -> str:
        """Return a scalar without any curly quotes around it, which YAML takes for content."""
        text = self.literal()
        if text.startswith(tuple(_CURLY_QUOTES)):
            return text.strip(QUOTES).strip()
        return text

    def literal(self) -> str:
        """Return a scalar as YAML reads it, with no space around it."""
        if not isinstance(self._node, yaml.ScalarNode):
            self.fail("expected a single value")
        return self._scalar().strip()

    def _scalar(self) -> str:
        """Join the surrogate pairs of JSON escapes, which the YAML parser leaves unchecked."""
        return str(self._node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def choice(self, choices: Collection[str]) -> str:
        if (text := plain_characters(self.text()).lower()) not in choices:
            self.fail(f"{self.text()!r} is not one of {', '.join(choices)}")
        return text

    def integer(self, least: int, most: int) -> int:
        text = self.text().removesuffix(".0")  # As some JSON writers print a whole number.
        if not (re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most):
            self.fail(f"{self.text()!r} is not a whole number from {least} to {most}")
        return int(text)

    def boolean(self) -> bool:
        if (value := _BOOLEANS.get(self.text().lower())) is None:
            self.fail(f"{self.text()!r} is not true or false")
        return value


def read_document(data: bytes, source: str) -> Node | None:
    """The one document in a file, or None if it holds none."""
    roots = read_documents(data, source)
    if len(roots) > 1:
        roots[1].fail("a second document starts here; keep one")
    return roots[0] if roots else None


def read_documents(data: bytes, source: str) -> list[Node]:
    if len(data) > MAX_BYTES:
        raise PluginError(f"{source}: larger than 1 MiB; is it the right file?")
    try:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
        if text.lstrip().startswith("{"):  # JSON may be indented with tabs; YAML may not.
            text = text.replace("\t", " ")
        _check_size(text, source)
        roots = [Node(source, node) for node in yaml.compose_all(text, yaml.BaseLoader)]
    except UnicodeDecodeError as error:
        raise PluginError(f"{source}: byte {error.start} is not UTF-8; save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{source}:{mark.line + 1}:{mark.column + 1}" if mark else source
        hint = _syntax_hint(error, text)
        raise PluginError(f"{place}: not valid YAML: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise PluginError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from error
    except (ValueError, OverflowError) as error:
        raise PluginError(f"{source}: not valid YAML: a \\U escape is out of range") from error
    return [root for root in roots if not root.is_null]


def _syntax_hint(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return advice to append to a syntax error, or an empty string if there is none."""
    culprit = text[error.problem_mark.index :] if error.problem_mark else ""
    if "alias" in str(error):
        return "; quote a value that starts with *"
    if culprit.startswith("\t"):
        return "; use spaces, not tabs"
    if culprit.startswith("```"):
        return "; remove the Markdown fences"
    if re.search(r"^ *//", text, re.MULTILINE):
        return "; start a comment with #, not //"
    if any(quote in text for quote in _CURLY_QUOTES):
        return "; replace any curly quotes with straight ones"
    return ""


def _check_size(text: str, source: str) -> None:
    """Refuse deep nesting and alias bombs from the event stream, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.BaseLoader):
        total += 1
        if isinstance(event, yaml.AliasEvent):
            circular = any(anchor == event.anchor for anchor, _ in unfinished)
            total += _MAX_NODES if circular else sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):  # A long one costs at each use of its alias.
            sizes[event.anchor] = len(event.value) // _NODE_BYTES
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = total - start
        if total > _MAX_NODES or len(unfinished) > _MAX_DEPTH:
            raise PluginError(f"{source}: nested too deeply or too large once aliases are expanded")
