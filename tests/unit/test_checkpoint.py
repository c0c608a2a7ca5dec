import json

import pytest

from plugin.model.checkpoint import parse_checkpoint
from plugin.model.errors import PluginError
from tests.support import go_driver as go

CLAIMS = [
    go.GoClaim("a", {"note": "<é> & more"}, [go.mig("gpu-0-mig-x", "GPU-0", 1)], mps="a-12345"),
    go.GoClaim("b", {}, [], completed=False),
]


@pytest.mark.parametrize(("boot", "uids"), [(None, {"a"}), ("boot-1", {"a", "b"})])
def test_v2_is_read_if_it_is_there_and_otherwise_v1(boot, uids):
    checkpoint = parse_checkpoint(data := go.checkpoint(CLAIMS, boot))
    assert (checkpoint.intact, checkpoint.boot_id) == (True, boot or "")
    assert checkpoint.claims.keys() == uids
    prepared, mps = checkpoint.claims["a"].devices()["gpu-0-mig-x"]
    assert (prepared.uuid, prepared.concrete.gi, mps) == ("GPU-0", 1, "a-12345")

    assert parse_checkpoint(json.dumps(json.loads(data), indent=2).encode()).intact
    assert not parse_checkpoint(data.replace(b"GPU-0", b"GPU-1")).intact


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"{}", b"\xff", b'{"v2": 1}', b'{"v3": {}}', b'{"v1": {"preparedClaims": []}}'],
)
def test_anything_else_is_an_error(data):
    with pytest.raises(PluginError, match="not a v1 or v2 checkpoint"):
        parse_checkpoint(data)
