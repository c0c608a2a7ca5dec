"""Each file here needs a guest of its own, booted with the options that its first line names."""

import pytest


@pytest.fixture
def machine(guest):
    """As it booted."""
    return guest
