import re

import pytest

from plugin.dra.slices import Features, build_slices, slice_name
from plugin.model import DRIVER_NAME
from plugin.model.slice_device import SliceDevice

LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
BODY = {"attributes": {"type": {"string": "gpu"}}, "capacity": {"memory": {"value": "80Gi"}}}


def devices(count, memory=80 * 2**30):
    capacity = {"memory": memory} if memory else {}
    return [SliceDevice(f"gpu-{n}", {"type": "gpu"}, capacity) for n in range(count)]


@pytest.mark.parametrize(
    ("version", "body"), [("v1", BODY), ("v1beta2", BODY), ("v1beta1", {"basic": BODY})]
)
def test_each_api_version_gets_its_own_shape(version, body):
    assert build_slices(devices(1), DRIVER_NAME, "node", version, Features()) == {
        "00000-gpu.nvidia.com-node": {
            "driver": "gpu.nvidia.com",
            "nodeName": "node",
            "pool": {"name": "node", "resourceSliceCount": 1},
            "devices": [{"name": "gpu-0", **body}],
        }
    }


@pytest.mark.parametrize(
    ("count", "sizes"), [(0, []), (128, [128]), (129, [128, 1]), (17 * 128, [128] * 17)]
)
def test_devices_are_split_at_the_limit_and_keep_their_order(count, sizes):
    slices = build_slices(devices(count), DRIVER_NAME, "node", "v1", Features())
    specs = [spec for _, spec in sorted(slices.items())]
    assert [len(spec["devices"]) for spec in specs] == sizes
    assert [spec["pool"]["resourceSliceCount"] for spec in specs] == [len(sizes)] * len(sizes)
    names = [device["name"] for spec in specs for device in spec["devices"]]
    assert names == [f"gpu-{n}" for n in range(count)]


def test_an_empty_capacity_is_left_out_as_the_server_would_store_it():
    [spec] = build_slices(devices(1, memory=None), DRIVER_NAME, "node", "v1", Features()).values()
    assert spec["devices"][0].keys() == {"name", "attributes"}


@pytest.mark.parametrize("stem", ["n" * 231, "n" * 232, "n" * 252, "n." * 126, "nn" + ".n" * 125])
def test_long_node_names_give_valid_and_distinct_slice_names(stem):
    names = {slice_name(index, DRIVER_NAME, stem + last) for index in (0, 1) for last in "ab"}
    assert len(names) == 4
    for name in names:
        assert len(name) <= 253
        assert re.fullmatch(rf"{LABEL}(\.{LABEL})*", name)
