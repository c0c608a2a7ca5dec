"""Reads the value of `--feature-gates`."""

from plugin.cli.parsing import boolean
from plugin.config.gates import INERT, ON_BY_DEFAULT, OPT_IN, UNSUPPORTED


def parse_gates(text: str) -> dict[str, bool]:
    gates = {}
    for item in filter(None, map(str.strip, text.split(","))):  # Charts leave a trailing comma.
        name, _, value = map(str.strip, item.partition("="))
        if name not in (*ON_BY_DEFAULT, *OPT_IN, *UNSUPPORTED, *INERT):
            raise ValueError(f"unknown feature gate {name!r}; see docs/reference.md")
        try:
            gates[name] = boolean(value)
        except ValueError:
            raise ValueError(f"write {name}=true or {name}=false") from None
        if gates[name] and name in UNSUPPORTED:
            raise ValueError(f"{name} is not supported; remove it or set it to false")
    return gates
