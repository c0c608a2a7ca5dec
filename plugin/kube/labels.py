"""Label selectors, in the syntax of `kubectl --selector`."""

import re
from collections.abc import Mapping

_COMMA_OUTSIDE_A_SET = re.compile(r",(?![^()]*\))")
_REQUIREMENT = re.compile(r"(?P<key>[\w./-]+)\s*(?P<operator>==|!=|[=<>]|\sin|\snotin)(?P<rest>.*)")


def matches(selector: str, labels: Mapping[str, str]) -> bool:
    """The selector's syntax is not checked: the API server does that when it is sent one."""
    requirements = [part.strip() for part in _COMMA_OUTSIDE_A_SET.split(selector)]
    return all(_holds(requirement, labels) for requirement in requirements if requirement)


def _holds(requirement: str, labels: Mapping[str, str]) -> bool:
    if requirement.startswith("!"):
        return requirement[1:].strip() not in labels
    parts = _REQUIREMENT.fullmatch(requirement)
    if parts is None:
        return requirement in labels
    actual, operator = labels.get(parts["key"]), parts["operator"].strip()
    values = [value.strip() for value in parts["rest"].strip(" ()").split(",")]
    if operator in ("=", "==", "in"):
        return actual in values
    if operator in ("!=", "notin"):
        return actual not in values
    if actual is None or not actual.isdecimal() or not values[0].isdecimal():
        return False
    if operator == "<":
        return int(actual) < int(values[0])
    return int(actual) > int(values[0])
