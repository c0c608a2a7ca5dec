"""The format on disk: it stays as released, and holds kinds of change that others do not know."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec import Struct

from plugin.claims.plan import Phase, PlannedDevice
from plugin.claims.steps import STEPS
from plugin.claims.steps.mig import MigModeOn
from plugin.claims.store import ClaimStore
from plugin.model import changes as released
from plugin.model.changes import Owner, UnknownChange
from plugin.model.claim import Allocation, Claim, ConfigEntry
from plugin.model.gpu import Facts
from plugin.model.mig import Instance, Mig, Placement, Profile
from plugin.model.roles import Role
from plugin.state import format
from plugin.state.codec import GpuCodec
from plugin.state.gpus import GpuStore
from tests.support.records import write_record
from tests.support.toys import Fabric, Led

FIXTURE = Path(__file__).parents[1] / "fixtures/state-v1"
[BOOT] = (path.name for path in (FIXTURE / "claims").iterdir())
KINDS = [kind for step in STEPS for kind in step.kinds]
GPU = "0000:1a:00.0"


def record_in(path):
    return json.loads(path.read_bytes())["record"]


def records(folder):
    return {str(p.relative_to(folder)): record_in(p) for p in folder.glob("[cg]*/**/*.json")}


def store(folder, *more_kinds, boot=BOOT):
    return GpuStore(folder, GpuCodec([*KINDS, *more_kinds]), boot, {})


def write(path, record):
    body = json.dumps(record).encode()
    path.parent.mkdir(exist_ok=True)
    write_record(path, body)


def test_opening_version_1_rewrites_no_file(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    before = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    claims = ClaimStore(tmp_path, GpuCodec(KINDS), BOOT)
    assert list(GpuStore(tmp_path, GpuCodec(KINDS), BOOT, claims.gpu_copies()).problems()) == []
    assert [plan.phase for plan in claims.plans()] == [Phase.PREPARED] * 10
    assert {path: path.stat().st_ino for path in tmp_path.rglob("*")} == before


def test_what_version_1_wrote_is_written_the_same_today(tmp_path):
    old, new = shutil.copytree(FIXTURE, tmp_path / "old"), tmp_path / "new"
    codec = GpuCodec(KINDS)
    GpuStore(new, codec, BOOT, store(old).all())
    for plan in ClaimStore(old, codec, BOOT).plans():
        ClaimStore(new, codec, BOOT).save(plan)
    rewritten = records(new)
    phases = [record.pop("phase") for name, record in rewritten.items() if "claims" in name]
    assert phases == ["prepared"] * 10

    def meaning(value):
        """The release wrote two of a role's defaults now and then."""
        if isinstance(value, dict):
            defaults = [("passthrough", "prebound"), ("shares", "disabled")]
            return {k: meaning(v) for k, v in value.items() if (k, v) not in defaults}
        return value

    assert meaning(rewritten) == meaning(records(FIXTURE))


@pytest.mark.parametrize(
    ("working", "record"),
    [
        (Facts, format.FactsRecord),
        (Mig, format.MigRecord),
        (Profile, format.ProfileRecord),
        (Instance, format.InstanceRecord),
        (Placement, format.PlacementRecord),
        (Role, format.RoleRecord),
        (Claim, format.ClaimRecord),
        (Allocation, format.AllocationRecord),
        (ConfigEntry, format.ConfigEntryRecord),
        (PlannedDevice, format.DeviceRecord),
    ],
)
def test_a_working_field_is_not_added_or_renamed_without_a_thought_for_the_disk(working, record):
    assert set(working.__struct_fields__) == set(record.__struct_fields__)


class FirstReleaseRecord(Struct):
    """A GPU's record as release 86ae226 reads and rewrites it."""

    changes: tuple[
        released.Switch
        | released.MigMode
        | released.Partition
        | released.Setting
        | released.MpsDaemon,
        ...,
    ] = ()


def with_changes(folder):
    owners = (Owner("device-plugin/toys"),)
    changes = MigModeOn(boot_id=BOOT, owners=owners), Fabric(name="a", boot_id=BOOT, owners=owners)
    store(folder, Fabric).update(GPU, changes=changes)
    return changes


def test_the_first_release_reads_its_own_kinds_and_loses_none_of_the_others(tmp_path):
    _, fabric = with_changes(tmp_path)
    path = tmp_path / f"gpus/{GPU}.json"
    [seen] = msgspec.convert(record_in(path), FirstReleaseRecord).changes
    assert seen == released.MigMode(boot_id=BOOT)  # It has no claim, so that release undoes it.

    write(path, {})
    gpus = store(tmp_path, Fabric)
    assert gpus.get(GPU).changes == (fabric,)
    gpus.update(GPU, changes=())
    assert store(tmp_path, Fabric).get(GPU).changes == ()


@pytest.mark.parametrize("boot", [BOOT, "the next boot"])
def test_a_kind_that_is_not_known_is_reported_and_kept_for_whoever_knows_it(tmp_path, boot):
    _, fabric = with_changes(tmp_path)
    gpus = store(tmp_path, boot=boot)
    gpus.update(GPU, role=Role(exclude=True))
    [problem] = gpus.problems()
    assert (problem.reason, "'ToyFabric'" in problem.message) == ("UnknownChange", True)
    in_force = [type(change) for change in gpus.get(GPU).changes]
    assert in_force == ([MigModeOn, UnknownChange] if boot == BOOT else [])
    assert fabric in store(tmp_path, Fabric).get(GPU).changes


def test_a_known_kind_in_a_new_shape_is_kept_like_an_unknown_one(tmp_path):
    stored = {"kind": "Partition", "boot_id": BOOT, "placement": "elsewhere"}
    write(path := tmp_path / f"gpus/{GPU}.json", {"changes": [stored]})
    store(tmp_path).update(GPU, role=Role(exclude=True))
    assert record_in(path) == {"role": {"exclude": True}, "later_changes": [stored]}


def test_a_kind_that_spans_gpus_needs_a_key():
    class Keyless(Led, frozen=True):
        spans_gpus = True

    with pytest.raises(ValueError, match="Keyless spans GPUs, and so needs a key"):
        GpuCodec([Keyless])


def test_two_kinds_cannot_share_a_tag():
    class Copied(Led, frozen=True):
        pass

    with pytest.raises(ValueError, match="two kinds of change have the tag 'ToyLed'"):
        GpuCodec([Led, Copied])
