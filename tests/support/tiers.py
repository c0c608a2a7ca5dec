"""What a tier of tests does on a machine that lacks its tools."""

import os

import pytest


def require(condition: object, how_to_get_it: str) -> None:
    """Skip unless the condition holds. With CI=true fail instead, so no tier goes unrun."""
    __tracebackhide__ = True
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(how_to_get_it, pytrace=False)
    pytest.skip(how_to_get_it, allow_module_level=True)
