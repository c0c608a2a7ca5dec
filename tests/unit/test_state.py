import json
import zlib

import msgspec
import pytest

from plugin.claims.plan import ClaimPlan, PlannedDevice
from plugin.claims.store import ClaimStore
from plugin.model.claim import Allocation, Claim
from plugin.model.claim_ref import ClaimRef
from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.model.opaque import GpuConfig
from plugin.state.codec import GpuCodec
from plugin.state.folder import FORMAT_VERSION, RecordFolder


class Record(msgspec.Struct):
    driver: str
    override: str = ""


@pytest.fixture
def folder(tmp_path):
    return RecordFolder(tmp_path, Record, sync=True)


def envelope(body, version=FORMAT_VERSION):
    return b'{"version":%d,"later":1,"crc32":%d,"record":%s}' % (version, zlib.crc32(body), body)


GOOD = envelope(b'{"driver":"nvidia"}')


def test_records_are_private_and_last_until_deleted(folder, tmp_path):
    folder.save("0000:4a:00.0", Record("nvidia"))
    folder.save("gone", Record("vfio-pci"))
    for _ in range(2):
        folder.delete("gone")
    assert RecordFolder(tmp_path, Record, sync=True).load() == (
        {"0000:4a:00.0": Record("nvidia")},
        [],
    )
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


def test_case_10_another_release_may_add_drop_and_space_fields(folder, tmp_path):
    (tmp_path / "a.json").write_bytes(envelope(b'{ "added": [1], "driver": "nvidia" }'))
    assert folder.load() == ({"a": Record("nvidia")}, [])


@pytest.mark.parametrize("part", ["allocation", "config"])
def test_case_10_a_claim_is_still_read_after_a_release_adds_a_field_to_it(tmp_path, part):
    allocation = Allocation("gpu", "gpu-0")
    device = PlannedDevice(allocation, DeviceType.GPU, "0000:4a:00.0", GpuConfig())
    plan = ClaimPlan(Claim(ClaimRef("default", "job", "a"), (allocation,)), (device,))
    ClaimStore(tmp_path, GpuCodec([]), "boot").save(plan)
    path = tmp_path / "claims/boot/a.json"
    newer = json.loads(path.read_bytes())["record"] | {"phase": "of a later release"}
    newer["grants"][0][part]["added"] = True
    path.write_bytes(envelope(json.dumps(newer).encode()))
    assert ClaimStore(tmp_path, GpuCodec([]), "boot").plans() == [plan]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(GOOD[: len(GOOD) // 2], id="half"),
        pytest.param(bytes(len(GOOD)), id="zeroed"),
        pytest.param(GOOD.replace(b"nvidia", b"nvidiA"), id="checksum"),
        pytest.param(envelope(b'{"driver":7}'), id="wrong type"),
        pytest.param(envelope(b'{"driver":"\xff"}'), id="not UTF-8"),
        pytest.param(envelope(b'{"driver":"nvidia"}', FORMAT_VERSION + 1), id="newer format"),
    ],
)
def test_case_11_an_unreadable_file_is_kept_and_reported_and_costs_no_other(folder, tmp_path, data):
    (tmp_path / "bad.json").write_bytes(data)
    (tmp_path / "good.json").write_bytes(GOOD)
    assert folder.load() == ({"good": Record("nvidia")}, ["bad"])

    [kept] = tmp_path.glob("bad*")
    [problem] = folder.problems()
    assert kept.read_bytes() == data
    assert (problem.reason, str(kept) in problem.message) == ("StateDamaged", True)
    kept.unlink()
    assert folder.problems() == []


def test_a_disk_that_refuses_gives_an_error_with_the_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PluginError, match=r"cannot write .*/file/a\.json"):
        RecordFolder(tmp_path / "file", Record, sync=True).save("a", Record("nvidia"))
