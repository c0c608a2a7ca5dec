"""Records that are damaged or another release's, a reboot, a wiped CDI folder and late calls."""

import json
import shutil
import signal
import threading

import grpc
import pytest

from tests.support.dividing import refusal
from tests.support.kinds import KINDS, Scene
from tests.support.records import write_record

DAMAGE = {
    "empty": lambda _data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "edited": lambda data: data.replace(b"gpu-", b"GPU-", 1),
    "newer": lambda data: data.replace(b'"version":1', b'"version":2', 1),
}


def prepare_all(scene):
    """The state before, and each claim's container."""
    scene.start()
    scene.wait_until_offered()
    idle = scene.state()
    return idle, {claim: scene.sandbox.prepare(claim) for claim in map(scene.allocate, scene.kinds)}


def unprepare_all(scene, claims):
    answers = scene.sandbox.kubelet.unprepare(*claims)
    assert [answer.error for answer in answers.values()] == [""] * len(claims)


def damage(scene, how, *patterns):
    scene.sandbox.stop(signal.SIGKILL)
    paths = [path for pattern in patterns for path in scene.sandbox.data_dir.glob(pattern)]
    written = {path: DAMAGE[how](path.read_bytes()) for path in paths}
    for path, data in written.items():
        path.write_bytes(data)
    scene.start()
    for path, data in written.items():
        [kept] = path.parent.glob(f"{path.name}.*.damaged")
        assert kept.read_bytes() == data
        scene.sandbox.wait_for(lambda kept=kept: str(kept) in scene.sandbox.log, "the warning")


@pytest.mark.parametrize(
    ("how", "records"),
    [
        ("empty", "gpus/*.json"),
        ("newer", "gpus/*.json"),
        ("cut short", "claims/*/*.json"),
        ("edited", "claims/*/*.json"),
    ],
)
def test_case_11_a_vm_and_a_partition_outlive_either_record_and_are_undone(build, how, records):
    scene = Scene(build, "on-demand", "dynamic-mig")
    idle, containers = prepare_all(scene)
    in_use = scene.hardware()
    damage(scene, how, records)

    for kind in scene.kinds:
        assert "still" in refusal(scene.sandbox, scene.allocate(kind, f"rival-{kind}"), 4)
    assert scene.hardware() == in_use
    scene.sandbox.api.stop()
    unprepare_all(scene, containers)
    scene.wait_for_state(idle)


def test_case_11_with_every_record_lost_nothing_is_touched_and_both_pods_can_finish(build):
    scene = Scene(build, "on-demand", "dynamic-mig")
    idle, containers = prepare_all(scene)
    in_use = scene.hardware()
    damage(scene, "cut short", "gpus/*.json", "claims/*/*.json")

    assert "still" in refusal(scene.sandbox, scene.allocate("dynamic-mig", "rival"), 4)
    unprepare_all(scene, containers)
    scene.wait_for_state(idle | {"hardware": in_use})


def as_another_release(value):
    """Every object that is not a map gains a field, and empty fields are no longer written."""
    if isinstance(value, list):
        return list(map(as_another_release, value))
    if not isinstance(value, dict):
        return value
    maps = {key: value[key] for key in ("names", "nvlinks", "capacity") if key in value}
    if "records" in value:
        maps["records"] = {a: as_another_release(r) for a, r in value["records"].items()}
    dropped = ("salvaged", "adopted", "records")
    kept = {k: as_another_release(v) for k, v in value.items() if v or k not in dropped}
    return kept | {k: v for k, v in maps.items() if k in kept} | {"added": {"later": [1]}}


def test_case_10_and_case_12_every_kind_outlives_a_rollback_a_wipe_and_a_reboot(build):
    scene = Scene(build, *KINDS)
    sandbox = scene.sandbox
    idle, containers = prepare_all(scene)
    prepared = scene.state()

    sandbox.stop(signal.SIGKILL)
    for path in sandbox.data_dir.glob("[cg]*/**/*.json"):
        body = json.dumps(as_another_release(json.loads(path.read_bytes())["record"]), indent=1)
        write_record(path, body.encode())
    sandbox.api.stop()
    shutil.rmtree(sandbox.cdi_dir)
    scene.start()
    assert list(sandbox.data_dir.rglob("*.damaged")) == []
    scene.wait_for_state(prepared)
    assert {claim: sandbox.prepare(claim) for claim in containers} == containers

    sandbox.stop(signal.SIGKILL)
    shutil.rmtree(sandbox.cdi_dir)
    scene.node.reboot()
    scene.node.mig(scene.address("static-mig")).set_mode(True)
    scene.node.mig(scene.address("static-mig")).create("3g.40gb", 4)
    idle["hardware"] = scene.hardware()
    sandbox.api.start()
    scene.start()
    scene.wait_for_state(idle)
    assert {claim: sandbox.prepare(claim) for claim in containers} == containers
    assert scene.hardware() == prepared["hardware"]
    unprepare_all(scene, containers)
    scene.wait_for_state(idle)


def test_a_release_that_a_gpus_record_missed_is_finished_after_a_kill(build):
    scene = Scene(build, "dynamic-mig", "time-sliced", "mps")
    idle, containers = prepare_all(scene)
    folder = scene.sandbox.data_dir / "gpus"
    in_the_way = [folder / f"{address}.json.gpu-dra-tmp" for address in scene.node.addresses]
    for path in in_the_way:
        path.mkdir()
    unprepare_all(scene, containers)
    scene.sandbox.stop(signal.SIGKILL)
    for path in in_the_way:
        path.rmdir()

    scene.start()
    scene.wait_for_state(idle)


def test_a_prepare_that_outlasts_its_deadline_changes_no_hardware(build):
    scene = Scene(build, "on-demand", "dynamic-mig", "time-sliced")
    sandbox = scene.sandbox
    scene.start()
    scene.wait_until_offered()
    idle, claims = scene.state(), list(map(scene.allocate, scene.kinds))
    all_asked = threading.Barrier(len(claims), lambda: sandbox.process.send_signal(signal.SIGSTOP))
    sandbox.api.intercept = lambda _, path: "/resourceclaims/" in path and all_asked.wait(60)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        sandbox.kubelet.prepare(*claims, timeout=3)
    sandbox.api.intercept = lambda *_: None
    sandbox.process.send_signal(signal.SIGCONT)

    unprepare_all(scene, claims)
    scene.wait_for_state(idle)
    assert scene.node.hardware.logged("changes") == scene.node.hardware.logged("writes") == []
