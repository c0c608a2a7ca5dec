"""The reference's tables of attributes and capacities say what is published."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from plugin.sim.node import h100s
from tests.support.dividing import roles

REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text()


def table(heading):
    text = REFERENCE[REFERENCE.index(f"| {heading} |") :].partition("\n\n")[0]
    return [row.strip("| ").split(" | ") for row in text.splitlines()[2:]]


def names(cell):
    return set(re.findall(r"`([^`]+)`", cell))


@pytest.fixture
def published(build):
    """The attributes and capacities of each type of device, on a node that has every sort."""
    gpus = h100s(5, prebound=[4])
    linked, peer, static, dynamic, _ = (gpu.address for gpu in gpus)
    gpus[0].nvlinks, gpus[1].nvlinks, gpus[2].mig_enabled = {peer: 12}, {linked: 12}, True
    node, sandbox = build(gpus)
    node.mig(static).create("7g.80gb", 0)
    sandbox.start(
        roles(
            node,
            {"select": linked, "passthrough": "on-demand"},
            {"select": peer, "shares": 2},
            {"select": dynamic, "mig": "dynamic"},
        )
    )
    sandbox.wait_for(lambda: len(sandbox.devices()) > 25, "the devices")
    found = {"attributes": defaultdict(set), "capacity": defaultdict(set)}
    for device in (d for item in sandbox.slices() for d in item["spec"].get("devices", [])):
        for part, types in found.items():
            for name in device[part]:
                types[re.sub(r"\d+$", "<n>", name)].add(device["attributes"]["type"]["string"])
    return found


def test_every_attribute_and_capacity_is_listed(published):
    assert published["attributes"] == {
        name: names(types) or {"gpu", "mig", "vfio"}
        for cell, types, _ in table("Attribute | On")
        for name in names(cell)
    }
    listed = {name for _, cell in table("Device | Capacities") for name in names(cell)}
    assert published["capacity"].keys() == listed - {"mig"}
