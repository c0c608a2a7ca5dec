"""Each GPU's state and reason, and that both APIs go by them."""

import pytest

from plugin.claims.steps.mig import MigModeOn
from plugin.deviceplugin.resources import list_resources
from plugin.inventory.snapshot import MissingFile, NvmlState
from plugin.model.availability import Reason, State
from plugin.model.fault import Fault
from plugin.model.xids import Action
from tests.support.offers import gpu, settings, snapshot

FAULT = Fault(109, Action.RESET, "then", "boot", 1)
DRA = {"api": "dra"}
NO_NODE = (MissingFile("/dev/nvidia0", "/dev/nvidia0", ()),)
AVAILABLE, WITHHELD, UNUSABLE = State

CASES = [
    (gpu(0), {}, AVAILABLE, Reason.AVAILABLE),
    (gpu(0, role=DRA), {}, AVAILABLE, Reason.AVAILABLE),
    (gpu(0, role=DRA, nvml=NvmlState.FIRST_QUERY), {}, AVAILABLE, Reason.AVAILABLE),
    (
        gpu(0, driver="vfio-pci", pods=("a/vm",)),
        {"holders": {"0000:00:00.0": ["a/vm"]}},
        AVAILABLE,
        Reason.AVAILABLE,
    ),
    (gpu(0, fault=FAULT), {}, WITHHELD, Reason.UNHEALTHY),
    (gpu(0, role=DRA, fault=FAULT, nvml=NvmlState.FAILED), {}, UNUSABLE, Reason.UNHEALTHY),
    (gpu(0, role={"exclude": True}), {}, UNUSABLE, Reason.EXCLUDED),
    (gpu(0, nvml=NvmlState.NO_LIBRARY), {}, UNUSABLE, Reason.DRIVER_MISSING),
    (gpu(0, role=DRA, driver="nouveau"), {}, UNUSABLE, Reason.WRONG_DRIVER),
    (gpu(0, facts=None, nvml=NvmlState.FIRST_QUERY), {}, UNUSABLE, Reason.NVML_PENDING),
    (gpu(0, nvml=NvmlState.FIRST_QUERY), {}, WITHHELD, Reason.NVML_PENDING),
    (gpu(0, nvml=NvmlState.FAILED, nvml_error="lost"), {}, UNUSABLE, Reason.NVML_FAILED),
    (gpu(0, driver="vfio-pci", obstacle="no IOMMU"), {}, UNUSABLE, Reason.PASSTHROUGH_BLOCKED),
    (gpu(0, role=DRA, changes=(MigModeOn(undo_error="busy"),)), {}, WITHHELD, Reason.UNDO_PENDING),
    (gpu(0, role=DRA), {"with_dra": False}, WITHHELD, Reason.API_NOT_SERVED),
    (gpu(0, role=DRA, pods=("a/b",)), {}, WITHHELD, Reason.HELD_BY_POD),
    (gpu(0, driver="vfio-pci", pods=("a/b",)), {}, WITHHELD, Reason.HELD_BY_POD),
    (gpu(0, mig=[]), {}, WITHHELD, Reason.NO_MIG_INSTANCES),
    (gpu(0, role=DRA, mig=[]), {}, WITHHELD, Reason.NO_MIG_INSTANCES),
    (
        gpu(0, mig=["1g.10gb", "3g.40gb"]),
        {"device_plugin": settings(MIG_STRATEGY="single")},
        WITHHELD,
        Reason.MIG_LAYOUT_DIFFERS,
    ),
    (gpu(0), {"device_plugin": None}, WITHHELD, Reason.CONFIG_UNREAD),
    (gpu(0, missing_files=NO_NODE), {}, WITHHELD, Reason.DEVICE_FILE_MISSING),
]


@pytest.mark.parametrize(("observed", "circumstances", "state", "reason"), CASES)
def test_a_gpu_is_on_offer_through_its_api_exactly_if_it_is_available(
    observed, circumstances, state, reason
):
    node = snapshot(observed, **{"device_plugin": settings(MIG_STRATEGY="mixed"), **circumstances})
    availability = node.gpus[observed.address].availability
    assert (availability.state, availability.reason) == (state, reason)
    assert bool(availability.message) == (state != AVAILABLE)

    in_slices = [device for device in node.devices if not device.taint]
    units = [u for r in list_resources(node).values() for u in r.units.values() if u.healthy]
    assert len(in_slices) + len(units) == (1 if state == AVAILABLE else 0)
