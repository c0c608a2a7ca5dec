"""The Python names of release 86ae226 can be imported, and called as they were."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from plugin.claims.plan import Grant, Plan, salvage_plan
from plugin.host.state import RecordFolder
from plugin.inventory.resources import Unit, build_resources
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.kube.slices import Features, build_slices, slice_name
from plugin.model.changes import Move, Switch
from plugin.model.claim import Allocation, Claim, ClaimRef
from plugin.model.device import Device, DeviceType
from plugin.model.gpu import Binding, Facts
from plugin.model.opaque import GpuConfig
from plugin.model.roles import Role
from plugin.model.xids import Action, Checkup, Verdict
from tests.support.offers import card, gpu, settings

LINES = (Path(__file__).parents[1] / "fixtures/released-names.txt").read_text().splitlines()[1:]
JOB = ClaimRef("default", "job", "a")


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_each_name_is_where_it_was(line):
    module, *names = line.split()
    imported = import_module(module)
    assert [name for name in names if not hasattr(imported, name)] == []


def old_gpu(number, facts=None, **fields):
    facts = facts or Facts(f"GPU-{number}", number)
    return Gpu(card(number), Binding("nvidia"), Role(api="device-plugin"), {}, facts, **fields)


def test_gpus_and_their_resources():
    fault = Verdict(109, Action.RESET, "then", "boot", 1, on_probation=True)
    empty = gpu(3, mig=[]).facts
    gpus = old_gpu(0), old_gpu(1, reason="lost"), old_gpu(2, verdict=fault), old_gpu(3, empty)
    chosen = replace(settings(), mig_strategy="mixed")
    resources, [problem] = build_resources(Snapshot({g.address: g for g in gpus}), chosen, {})
    healthy = {name: unit.healthy for name, unit in resources["nvidia.com/gpu"].units.items()}
    assert healthy == {"GPU-0": True, "GPU-1": False, "GPU-2": False}
    assert "0000:03:00.0 is not on offer: it is in MIG mode" in problem.message
    assert (gpus[1].why_not, gpus[2].verdict, gpus[0].pending) == ("lost", fault, False)
    changed = msgspec.structs.replace(gpus[0], reason="gone")
    assert (isinstance(changed, Gpu), changed.why_not, changed.address) == (
        True,
        "gone",
        "0000:00:00.0",
    )
    assert not Unit(old_gpu(0, withheld="held"), "GPU-0").healthy
    assert fault.after(Checkup(), 0, rebound=False) is None
    assert fault.joined(msgspec.structs.replace(fault, on_probation=False)).on_probation is False


def test_plans_and_changes(tmp_path):
    allocation = Allocation("gpu", "gpu-0")
    grant = Grant(allocation, DeviceType.GPU, "0000:4a:00.0", GpuConfig())
    plan = Plan(Claim(JOB, (allocation,)), (grant,), done=True)
    RecordFolder(tmp_path, Plan, sync=False).save("a", plan)
    assert RecordFolder(tmp_path, Plan, sync=False).load() == ({"a": plan}, [])
    assert (plan.addresses, plan.changes_hardware) == ({"0000:4a:00.0"}, False)
    assert salvage_plan("a", ["gpu-0"], Snapshot(names={"gpu-0": ("x", DeviceType.GPU)})).salvaged

    switch = Switch(
        moves=(Move("x", "nvidia", None, "vfio-pci"),), persistence=False, claims=(JOB,)
    )
    assert (switch.undoing, switch.belongs_to("a"), switch.key) == (
        "bind x to nvidia",
        True,
        Switch,
    )


def test_slices():
    device = Device("gpu-0", DeviceType.GPU, "0000:4a:00.0", {"type": "gpu"}, {})
    slices = build_slices([device], "node", "v1", Features())
    assert slices[slice_name(0, "node")]["driver"] == "gpu.nvidia.com"
