"""Prepare, undo and recovery, with toy steps that the product's code has never heard of."""

import json
from types import SimpleNamespace

import pytest

from plugin.claims.adoption import Adoption
from plugin.claims.changelog import ChangeLog
from plugin.claims.edits import DeviceEdits
from plugin.claims.locks import Locks
from plugin.claims.manager import ClaimManager
from plugin.claims.recovery import ended_during_rollback, interrupted_owners
from plugin.claims.runner import ChangeRunner
from plugin.claims.specs import Specs
from plugin.claims.store import ClaimStore
from plugin.claims.undo import UndoRunner
from plugin.host.nvml.client import Nvml
from plugin.inventory.inventory import Inventory
from plugin.model import DRIVER_NAME
from plugin.model.changes import Owner
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline
from plugin.sim.container import create_container
from plugin.state.gpus import GpuStore
from tests.support.scanning import BOOT, ScannedNode
from tests.support.toys import Fabric, FabricStep, Led, LedStep
from tests.support.waiting import wait_for

A, B = "0000:1a:00.0", "0000:3b:00.0"


class Rig:
    def __init__(self, folder):
        self.node = node = ScannedNode(folder)
        node.answer()
        self.inventory = Inventory(
            node.scanner, node.nvml, 3600, lambda _snapshot: None, node.clock
        )
        self.inventory.start()
        self.changes = ChangeLog(node.store, node.sysfs, BOOT)
        self.store = ClaimStore(node.data_dir, node.codec, BOOT)
        self.done, self.claims, self.cdi = [], {}, folder / "cdi"
        context = SimpleNamespace(changes=self.changes, inventory=self.inventory)
        self.fabric, self.led = steps = FabricStep(context, self.done), LedStep(context, self.done)
        runner, nvml, self.gpu_locks = ChangeRunner(steps, self.changes), Nvml(), Locks("GPU")
        self.undo = UndoRunner(
            steps=steps,
            changes=self.changes,
            gpu_locks=self.gpu_locks,
            nvml=nvml,
            on_change=self.inventory.wake,
            clock=node.clock,
        )
        edits = DeviceEdits(node.host, node.sysfs, node.proc)
        self.specs = Specs(
            self.cdi, folder, edits, runner.container_edits, pool="n", with_metadata=False
        )
        self.manager = ClaimManager(
            pool="n",
            fetch=lambda ref, _deadline: self.claims[ref.uid],
            inventory=self.inventory,
            store=self.store,
            specs=self.specs,
            changes=self.changes,
            runner=runner,
            undo=self.undo,
            adoption=Adoption(
                folder, self.store, self.changes, boot_id=BOOT, pool="n", namespace=""
            ),
            claim_locks=Locks("claim"),
            gpu_locks=self.gpu_locks,
            nvml=nvml,
            on_change=lambda: None,
        )

    def prepare(self, uid, *devices, seconds=60):
        results = [
            {"request": "gpu", "driver": DRIVER_NAME, "pool": "n", "device": d} for d in devices
        ]
        self.claims[uid] = {
            "metadata": {"uid": uid},
            "status": {"allocation": {"devices": {"results": results}}},
        }
        prepared = self.manager.prepare(ClaimRef("default", uid, uid), Deadline(seconds))
        return create_container(self.cdi, [name for device in prepared for name in device.cdi_ids])

    def unprepare(self, uid, seconds=60):
        self.done.clear()
        self.manager.unprepare(uid, Deadline(seconds))

    def why_not(self):
        return [gpu.availability.message for gpu in self.inventory.scan(Deadline(60)).gpus.values()]

    def retry_until_undone(self):
        def is_undone():
            self.node.clock.now += 60
            self.undo.retry_in_background()
            return not self.changes.all()

        wait_for(is_undone, "the undo")

    def after_restart(self):
        node = self.node
        store = ClaimStore(node.data_dir, node.codec, BOOT)
        gpus = GpuStore(node.data_dir, node.codec, BOOT, store.gpu_copies())
        return store, ChangeLog(gpus, node.sysfs, BOOT)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_steps_apply_in_order_and_a_change_across_gpus_is_undone_once_after_them_all(rig):
    assert {"/dev/nvidia0", "/dev/nvidia1"} <= rig.prepare("job", "gpu-0", "gpu-1").nodes.keys()
    assert rig.done == ["fabric on", f"led on {A}", f"led on {B}"]
    rig.unprepare("job")
    assert (sorted(rig.done[:2]), rig.done[2:]) == (
        [f"led off {A}", f"led off {B}"],
        ["fabric off"],
    )
    assert (rig.changes.all(), list(rig.cdi.iterdir()), rig.why_not()) == ([], [], ["", ""])


def test_a_step_adds_to_its_own_claims_containers(rig):
    assert rig.prepare("a", "gpu-0").env["LED"] == "a"
    assert rig.prepare("b", "gpu-1").env["LED"] == "b"


def test_a_change_across_gpus_cannot_be_begun_on_others_until_it_is_undone(rig):
    rig.prepare("job", "gpu-0")
    for _ in range(2):
        with pytest.raises(PluginError, match=f"ToyFabric job is still in force on {A}"):
            rig.changes.begin(Fabric(name="job"), Owner("some/part"), B)
        rig.changes.release("job")
    assert rig.changes.on(B) == ()


def test_the_intent_is_on_disk_before_the_hardware_is_touched(rig):
    seen = []
    rig.fabric.act = lambda _what: seen.extend(rig.after_restart()[1].all())
    rig.prepare("job", "gpu-0", "gpu-1")
    assert [(a, type(c), c.done) for a, c in sorted(seen, key=str)] == [
        (A, Fabric, False),
        (B, Fabric, False),
    ]


def test_a_step_that_fails_leaves_nothing_behind(rig):
    rig.led.failures[f"led on {B}"] = "the LED is broken"
    with pytest.raises(PluginError, match="the LED is broken"):
        rig.prepare("job", "gpu-0", "gpu-1")
    assert rig.done[-1] == "fabric off"
    assert (rig.changes.all(), rig.store.plans(), rig.specs.uids_on_disk()) == ([], [], set())


def test_a_failed_undo_holds_back_what_it_stands_on_and_is_retried(rig):
    rig.prepare("job", "gpu-0", "gpu-1")
    rig.led.failures[f"led off {B}"] = "the LED is stuck"
    rig.unprepare("job")
    assert rig.done == [f"led off {A}"]
    assert rig.why_not() == [
        f"cannot release the fabric: the undo on {B} has to finish first",
        "cannot turn the LED off: the LED is stuck",
    ]
    with pytest.raises(PluginError, match=rf"^gpu-1 \({B}\): the LED is stuck"):
        rig.prepare("next", "gpu-1")

    rig.led.failures.clear()
    rig.retry_until_undone()
    assert rig.done == [f"led off {A}", f"led off {B}", "fabric off"]
    assert rig.why_not() == ["", ""]


def test_an_undo_that_has_no_time_keeps_the_real_cause(rig):
    rig.prepare("job", "gpu-0")
    rig.led.failures[f"led off {A}"] = "the LED is stuck"
    rig.unprepare("job")
    rig.led.failures[f"led off {A}"] = "it did not answer within 0 s"
    rig.undo.undo([A], Deadline(0))
    assert rig.why_not()[0] == "cannot turn the LED off: the LED is stuck"


def test_a_gpu_whose_lock_is_not_to_be_had_is_withdrawn_and_its_pod_still_ends(rig):
    rig.prepare("job", "gpu-0")
    with rig.gpu_locks.hold([A], Deadline(60)):
        rig.unprepare("job", seconds=0.05)
        assert "another call is still at work" in rig.why_not()[0]
        assert rig.store.plans() == []
    rig.retry_until_undone()


def test_a_device_goes_to_one_claim_at_a_time(rig):
    rig.prepare("first", "gpu-0")
    with pytest.raises(PluginError, match="still held by claim default/first"):
        rig.prepare("second", "gpu-0", seconds=1)
    rig.unprepare("first")
    assert "/dev/nvidia0" in rig.prepare("second", "gpu-0").nodes


def test_an_owner_need_not_be_a_claim(rig):
    owner = Owner("device-plugin/leds")
    rig.changes.begin(Led(), owner, A)
    rig.changes.finish(Led(), A)
    with pytest.raises(PluginError, match="still set up for device-plugin/leds"):
        rig.prepare("job", "gpu-0", seconds=1)
    assert rig.why_not()[0].startswith("it is set up for device-plugin/leds")

    store, changes = rig.after_restart()
    assert changes.find(A, Led).owners == (owner,)
    assert interrupted_owners(store, changes, rig.inventory.snapshot) == set()
    assert ended_during_rollback(store, changes, lambda _uid: False) == set()

    rig.undo.undo(rig.changes.release(owner.id), Deadline(60))
    assert (rig.done, rig.changes.all()) == ([f"led off {A}"], [])


def test_a_restart_finds_the_claim_that_was_cut_short_and_no_other(rig):
    rig.prepare("whole", "gpu-0")
    found = []
    rig.led.act = lambda _what: found.append(
        interrupted_owners(*rig.after_restart(), rig.inventory.snapshot)
    )
    rig.prepare("halfway", "gpu-1")
    assert found == [{"halfway"}]
    rig.changes.release("whole")  # As an unprepare does first.
    assert interrupted_owners(*rig.after_restart(), rig.inventory.snapshot) == {"whole"}


def test_a_claim_that_the_first_release_unprepared_is_found_after_the_next_upgrade(rig):
    rig.prepare("ended", "gpu-0")
    rig.prepare("lost", "gpu-1")
    for path in rig.node.data_dir.glob("claims/*/*.json"):
        assert json.loads(path.read_bytes())["record"]["done"]
        path.unlink()
    rig.specs.remove("ended")
    assert ended_during_rollback(*rig.after_restart(), rig.specs.exists) == {"ended"}
