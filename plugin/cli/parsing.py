"""Parses flags that environment variables can also set, as Kubernetes' Go programs do."""

import argparse
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn


class UsageError(Exception):
    """The command line is wrong. The message is one line."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError instead of exiting."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


@dataclass(frozen=True)
class Flag:
    """One command-line flag: its names, variables, default and parser."""

    name: str
    default: str
    help: str
    parse: Callable[[str], Any] = str
    """Converts the flag's text, or raises ValueError with what it expected."""
    aliases: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """The environment variables that set it; by default, its name in upper case."""
    repeats: bool = False
    """Whether it may be given several times, which is the same as once with commas."""

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def environment(self) -> tuple[str, ...]:
        return self.variables or (self.field.upper(),)


def parse_flags(
    parser: Parser, flags: Sequence[Flag], argv: Sequence[str], environ: Mapping[str, str]
) -> tuple[dict[str, Any], set[str]]:
    """Each flag's value by field, and the names of the flags that were set.

    A flag beats a variable, which beats the default. An empty variable counts as unset.
    """
    add_flags(parser, flags)
    return flag_values(flags, vars(parser.parse_args(go_style(argv, flags))), environ)


def add_flags(parser: Parser, flags: Sequence[Flag], *, hidden: bool = False) -> None:
    for flag in flags:
        default = f"; default {flag.default}" if flag.default else ""
        described = f"{flag.help} [${', $'.join(flag.environment)}{default}]"
        parser.add_argument(
            *(f"--{name}" for name in (flag.name, *flag.aliases)),
            dest=flag.field,
            action="append",
            metavar="VALUE",
            help=argparse.SUPPRESS if hidden else described,
            nargs="?" if flag.parse is boolean else None,
            const="true" if flag.parse is boolean else None,
        )


def go_style(argv: Sequence[str], flags: Sequence[Flag]) -> list[str]:
    """Turn `-flag` into `--flag`, since Go programs take one dash as well as two."""
    names = {name for flag in flags for name in (flag.name, *flag.aliases)}
    return [f"-{w}" if w[:1] == "-" and w[1:].partition("=")[0] in names else w for w in argv]


def flag_values(
    flags: Sequence[Flag], typed: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[dict[str, Any], set[str]]:
    values = {}
    given = set()
    for flag in flags:
        source, text = _source_and_text(flag, typed[flag.field], environ)
        try:
            values[flag.field] = flag.parse(text)
        except ValueError as error:
            raise UsageError(f"{source} is {text!r}: {error}") from error
        if source:
            given.add(flag.name)
    return values, given


def _source_and_text(
    flag: Flag, typed: Sequence[Any] | None, environ: Mapping[str, str]
) -> tuple[str, str]:
    """Return the flag or variable that sets the value, and its text. A default has no source."""
    if typed:
        # Python 3.11's argparse turns the value of `--flag=--` into an empty list.
        texts = ["--" if text == [] else text for text in typed]
        return f"--{flag.name}", ",".join(texts) if flag.repeats else texts[-1]
    for name in flag.environment:
        if text := environ.get(name):
            return name, text
    return "", flag.default


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError("expected true or false")
    return text.lower() in ("true", "t", "1")


def integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise ValueError("expected a whole number")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("expected a number")
    return value


def seconds(text: str) -> float:
    if not 0 < (value := number(text.removesuffix("s"))) <= 86400:
        raise ValueError("expected seconds, above 0 and up to 86400")
    return value


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text

    return parse


def host_path(text: str) -> str:
    """Parse a path on the host. Another process opens it, so it must be absolute or empty."""
    if not text:
        return ""
    if not text.startswith("/"):
        raise ValueError("expected an absolute path")
    return os.path.normpath(text)


def local_path(text: str) -> str:
    if not text:
        raise ValueError("expected a path")
    return os.path.abspath(text)
