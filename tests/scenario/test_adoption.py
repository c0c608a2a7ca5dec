"""Taking over from the Go driver on a node whose pods are running."""

import json
import shutil
import signal
import socket

import pytest

from plugin.sim.mig import uuid_of
from plugin.sim.node import h100s
from plugin.sim.sandbox import opaque
from tests.support import go_driver as go
from tests.support.handover import LONG, MPS, Handover


@pytest.fixture
def handover(build):
    return lambda count=2, prebound=(): Handover(*build(h100s(count, prebound)))


def test_every_kind_of_claim_is_kept_held_and_undone_once(handover):
    old = handover(7, prebound=[6])
    node, sandbox = old.node, old.sandbox
    old.add("plain", old.gpu(0))
    old.add("monitor", old.gpu(0), old.gpu(1), admin=True)
    old.add("sliced", old.gpu(1), config=[LONG])
    old.set(1, time_slice=3)
    mps = old.add("mps", old.gpu(2), config=[MPS])
    mps.mps = f"{mps.uid}-0a1b2"
    old.set(2, compute_mode=3)
    (pipe := sandbox.data_dir / "mps" / mps.mps / "pipe").mkdir(parents=True)
    deployment = {"metadata": {"name": f"mps-control-daemon-{mps.mps}"}}
    sandbox.api.objects.create("deployments/nvidia", deployment)
    old.add("static", *old.divide(3, 0))
    left, right = old.divide(4, 0, 4)
    old.add("left", left)
    old.add("right", right)
    old.add("share-a", old.gpu(5), config=[LONG], shared=True)
    old.add("share-b", old.gpu(5), config=[LONG], shared=True)
    old.set(5, time_slice=3)
    old.add("vm", go.vfio("gpu-vfio-6", node.addresses[6]))
    written, changes = old.write(), node.hardware.logged("changes")
    roles = {"gpus": [{"select": old.uuids[4], "mig": "dynamic"}]}
    roles["gpus"].append({"select": old.uuids[5], "shares": 2})
    flags = "--namespace=nvidia", f"--node-config={node.put('/roles.json', json.dumps(roles))}"

    sandbox.start(*flags)
    old.wait_adopted(*old.claims)
    assert old.specs(".yaml") == set()
    assert node.hardware.logged("changes") == changes
    for name, minor in {"plain": 0, "sliced": 1, "static": 3, "right": 4, "share-b": 5}.items():
        assert f"/dev/nvidia{minor}" in old.restart_container(name).nodes
    assert {"/dev/nvidia0", "/dev/nvidia1"} <= old.restart_container("monitor").nodes.keys()
    assert old.restart_container("mps").mounts["/tmp/nvidia-mps"] == str(pipe)
    assert list(old.restart_container("vm").nodes) == ["/dev/vfio/26"]
    for name in ("plain", "monitor", "sliced", "left", "vm"):  # As after a kubelet's restart.
        assert sandbox.prepare(old.ref(name)) == old.restart_container(name)
    old.assert_held("gpu-0", by="plain")

    listed = old.listed()
    assert {name: c["state"] for name, c in listed.items()} == dict.fromkeys(old.claims, "adopted")
    assert listed["static"]["restores"] == listed["monitor"]["restores"] == []
    assert "recorded no earlier driver" in listed["vm"]["restores"][0]
    assert f"gpu-vfio-6 ({node.addresses[6]}) will stay bound" in sandbox.log

    old.end("plain", "left", "share-a")
    assert [instance.start for instance in old.hardware(4).instances] == [4]
    assert old.hardware(5).time_slice == 3
    sandbox.stop(signal.SIGKILL)
    sandbox.start(*flags)
    sandbox.prepare(new := sandbox.allocate("new", "gpu-0"))
    sandbox.unprepare(new)
    assert sandbox.log.count("adopted the Go driver's claim") == len(old.claims)

    old.end(*old.claims)
    assert [old.hardware(n).time_slice for n in (1, 5)] == [0, 0]
    assert old.hardware(2).compute_mode == 0
    assert not pipe.parent.exists()
    assert sandbox.api.objects.listing("deployments/nvidia")["items"] == []
    assert len(old.hardware(3).instances) == 1
    assert (old.hardware(4).instances, old.hardware(4).mig_enabled) == ([], False)
    assert node.kernel.driver_of(node.addresses[6]) == "vfio-pci"
    assert (list(sandbox.cdi_dir.iterdir()), old.listed()) == ([], {})
    assert old.checkpoint.read_bytes() == written


def test_we_wait_for_the_go_driver_and_read_what_it_wrote_last(handover):
    old = handover()
    sandbox = old.sandbox
    old.add("early", old.gpu(0))
    old.write(v2=False)
    with socket.create_server(str(sandbox.data_dir / "dra.sock"), family=socket.AF_UNIX):
        sandbox.process = sandbox.launch()
        old.wait_logged("another plugin is serving")
        assert old.listed()["early"]["state"] == "adopted"  # What we would find.
        assert (old.specs(".json"), sandbox.slices()) == (set(), [])
        old.add("late", old.gpu(1))
        old.write(v2=False)
    old.wait_adopted("early", "late")


def test_ids_in_its_other_specs_are_kept_and_its_metadata_files_removed(handover):
    old = handover(1, prebound=[0])
    sandbox = old.sandbox
    claim = old.add("vm", go.vfio("gpu-vfio-0", old.node.addresses[0]))
    uid, claim.other_ids = claim.uid, ["k8s.gpu.nvidia.com/device=all"]
    devices = [{"name": "all", "containerEdits": {"env": ["BASE=yes"]}}]
    base = sandbox.cdi_dir / "base.json"
    base.write_text(json.dumps({"kind": "k8s.gpu.nvidia.com/device", "devices": devices}))
    old.write()
    folder = sandbox.data_dir / "dra-device-metadata"
    file = old.node.put(str(folder.relative_to(old.node.root) / "default_vm/gpu/metadata.json"), "")
    edits = {"mounts": [{"hostPath": str(file), "containerPath": "/metadata.json"}]}
    devices = [{"name": f"{uid}_gpu", "containerEdits": edits}]
    spec = json.dumps({"kind": "gpu.nvidia.com/metadata", "devices": devices})
    (sandbox.cdi_dir / f"gpu.nvidia.com_metadata_{uid}_gpu.json").write_text(spec)

    sandbox.start()
    container = sandbox.prepare(old.ref("vm"))
    assert (container.mounts, container.env["BASE"]) == ({"/metadata.json": str(file)}, "yes")
    old.end("vm")
    assert [*sandbox.cdi_dir.iterdir(), *folder.iterdir()] == [base]


def test_a_bad_checksum_keeps_the_holders_and_undoes_nothing(handover):
    old = handover(1)
    old.add("sliced", old.gpu(0), config=[LONG])
    old.set(0, time_slice=3)
    old.checkpoint.write_bytes(old.write().replace(b"sliced-pod", b"spiced-pod"))

    old.sandbox.start()
    old.wait_logged("fails its checksum")
    old.assert_held("gpu-0", by="sliced")
    old.end("sliced")
    assert (old.hardware(0).time_slice, old.specs()) == (3, set())
    old.checkpoint.unlink()
    old.wait_logged("CheckpointDamaged: resolved")


@pytest.mark.parametrize("why", ["reboot", "only started", "truncated"])
def test_a_claim_that_is_not_in_force_is_prepared_as_new(handover, why):
    old = handover(1)
    old.add("job", old.gpu(0)).completed = why != "only started"
    written = old.write()
    if why == "reboot":
        old.node.reboot()
    elif why == "truncated":
        old.checkpoint.write_bytes(written[:100])

    old.sandbox.start()
    assert "/dev/nvidia0" in old.sandbox.prepare(old.ref("job")).nodes
    assert old.specs(".yaml") == set()
    assert "adopted the Go" not in old.sandbox.log
    if why != "only started":
        old.wait_logged("no claim is adopted")


def test_with_no_driver_pods_end_and_the_undo_follows_when_it_comes(handover):
    old = handover()
    old.add("ends", old.gpu(0), config=[LONG])
    old.set(0, time_slice=3)
    old.add("stays", old.gpu(1))
    old.write()
    away = old.node.driver_root.rename(old.node.root / "away")

    old.sandbox.start()
    old.end("ends")
    assert old.specs(".yaml") == {"stays"}
    old.sandbox.stop(signal.SIGKILL)
    away.rename(old.node.driver_root)
    old.sandbox.start()

    old.wait_adopted("stays")
    old.sandbox.wait_for(lambda: old.hardware(0).time_slice == 0, "the undo")
    assert old.listed().keys() == old.specs() == {"stays"}


def test_a_claim_with_one_failing_gpu_still_holds_and_frees_its_other(handover):
    old = handover()
    sandbox = old.sandbox
    old.add("pair", old.gpu(0), old.gpu(1), config=[LONG])
    old.set(0, time_slice=3)
    old.set(1, time_slice=3, faults={"*": "UNKNOWN"})
    old.write()

    sandbox.start()
    old.wait_logged("is not adopted: no GPU that answers")
    old.assert_held("gpu-0", by="pair")
    assert old.specs(".yaml") == {"pair"}
    old.end("pair")
    assert old.hardware(0).time_slice == 0
    old.wait_logged("ClaimNotAdopted: resolved")

    old.set(0, time_slice=3)  # Now it is an administrator's.
    old.set(1, faults={})
    sandbox.wait_for(lambda: old.hardware(1).time_slice == 0, "the other undo")
    sandbox.prepare(sandbox.allocate("new", "gpu-0"))
    assert old.hardware(0).time_slice == 3


def test_a_claim_that_we_cannot_serve_holds_its_device_and_keeps_its_spec(handover):
    old = handover()
    old.divide(0, 0, 4)
    instance = uuid_of(old.hardware(0), old.hardware(0).instances[0])
    old.add("old-name", go.mig_before_25_12("gpu-0-mig-9-0-4", instance))
    old.add("new-field", old.gpu(1), config=[opaque("GpuConfig", novelty=True)])
    old.write()

    old.sandbox.start()
    old.wait_logged("has no device named gpu-0-mig-9-0-4")
    old.wait_logged("unknown field `novelty`")
    old.assert_held("gpu-0-mig-3g40gb-9-0", by="old-name")
    old.assert_held("gpu-1", by="new-field")
    old.sandbox.prepare(old.sandbox.allocate("beside", "gpu-0-mig-3g40gb-9-4"))
    assert old.listed()["old-name"]["state"] == "held"
    assert old.specs(".yaml") == old.claims.keys()
    old.end(*old.claims)
    assert old.specs() == set()
    old.sandbox.prepare(old.sandbox.allocate("next", "gpu-1"))


def test_a_gpu_that_it_gave_out_takes_another_role_only_once_it_is_free(handover):
    old = handover()
    sandbox = old.sandbox
    old.add("a", old.gpu(0))
    old.add("b", old.gpu(1))
    old.write()
    sandbox.device_manager.start()
    sandbox.start(f"--node-config={old.node.put('/roles.yaml', 'gpus: [')}")
    old.wait_logged("the node configuration excludes it")
    assert old.specs(".yaml") == {"a", "b"}

    roles = [{"select": old.uuids[0], "exclude": True}]
    roles.append({"select": old.uuids[1], "api": "device-plugin"})
    old.node.put("/roles.yaml", json.dumps({"gpus": roles}))
    old.wait_adopted("a", "b")
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    assert sandbox.device_manager.healthy() == {}
    old.end("a", "b")
    sandbox.wait_for_devices()
    served = {"nvidia.com/gpu": [old.uuids[1]]}
    sandbox.wait_for(lambda: sandbox.device_manager.healthy() == served, "the device plugin")


@pytest.mark.parametrize("lost", [["adopted"], ["adopted", "claims"]], ids="+".join)
def test_an_adoption_that_a_crash_cut_short_is_finished(handover, lost):
    old = handover(1)
    claim = old.add("part", *old.divide(0, 0))
    old.write()
    old.sandbox.start("--feature-gates=DynamicMIG=true")
    old.wait_adopted("part")
    old.sandbox.stop(signal.SIGKILL)
    for name in lost:
        shutil.rmtree(old.sandbox.data_dir / name)
    claim.write_spec(old.sandbox.cdi_dir)

    old.sandbox.start("--feature-gates=DynamicMIG=true")
    old.sandbox.wait_for(lambda: not old.specs(".yaml"), "one spec")
    assert "/dev/nvidia0" in old.restart_container("part").nodes
    old.end("part")
    assert (old.hardware(0).instances, old.hardware(0).mig_enabled) == ([], False)


def test_a_spec_that_the_go_driver_writes_after_our_start_gives_way(handover):
    old = handover(1)
    old.write()
    old.sandbox.start()
    claim = old.add("late", old.gpu(0))
    assert "/dev/nvidia0" in old.sandbox.prepare(old.ref("late")).nodes
    assert old.specs(".yaml") == set()
    claim.write_spec(old.sandbox.cdi_dir)
    old.end("late")
    assert old.specs() == set()


def test_a_claim_is_adopted_again_if_the_go_driver_has_prepared_it_again(handover):
    old = handover(1)
    claim = old.add("job", old.gpu(0))
    for pod in ("first", "second"):
        claim.status["reservedFor"] = [{"resource": "pods", "name": pod}]
        old.write()
        old.sandbox.start()
        old.wait_adopted("job")
        old.end("job")
        old.sandbox.stop()


def test_claims_that_ended_before_their_adoption_leave_no_mig_mode_behind(handover):
    old = handover(4)
    for position in range(4):
        old.add(f"job-{position}", *old.divide(position, 0))
    old.write()
    away = old.node.driver_root.rename(old.node.root / "away")
    old.sandbox.start("--feature-gates=DynamicMIG=true")
    old.end(*old.claims)
    old.sandbox.stop(signal.SIGKILL)
    away.rename(old.node.driver_root)

    old.sandbox.start("--feature-gates=DynamicMIG=true")
    old.sandbox.wait_for(lambda: not any(old.hardware(n).mig_enabled for n in range(4)), "the undo")
    assert "someone else has MIG instances" not in old.sandbox.log
