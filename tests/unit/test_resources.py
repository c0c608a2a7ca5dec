"""Which resources and ids the device-plugin API offers."""

from dataclasses import replace

import pytest
from msgspec import structs

from plugin.config.plugin_config import Replication
from plugin.deviceplugin.resources import list_resources, start_problems, vfio_resource
from plugin.inventory.problems import gpu_problems
from plugin.inventory.snapshot import NvmlState
from tests.support.offers import card, gpu, settings, snapshot

VFIO = "GH100_H100_SXM5_80GB"
SMALL, MEDIA, HALF = "1g.10gb", "1g.10gb+me", "3g.40gb"


def build(*gpus, strategy="none", holders=None, **replication):
    chosen = replace(settings(MIG_STRATEGY=strategy), replication=Replication(**replication))
    node = snapshot(*gpus, device_plugin=chosen, holders=holders or {})
    resources = list_resources(node)
    with_driver = structs.replace(node, driver=object())
    problems = gpu_problems(with_driver, {}, module_loaded=True, where_searched=str)
    return resources, [*problems, *start_problems(node, resources)]


def offer(*gpus, **options):
    """The ids by resource, with a ! before those that are unhealthy."""
    return {
        name.removeprefix("nvidia.com/"): ["!" * (not u.healthy) + n for n, u in r.units.items()]
        for name, r in build(*gpus, **options)[0].items()
    }


def problems(*gpus, **options):
    return [problem.message for problem in build(*gpus, **options)[1]]


def test_none_counts_whole_gpus_whatever_their_mode():
    assert offer(gpu(0), gpu(1, mig=[HALF]), gpu(2, mig=[])) == {"gpu": ["GPU-0", "GPU-1", "GPU-2"]}


def test_mixed_has_a_resource_for_each_profile():
    gpus = gpu(0), gpu(1, mig=[HALF, MEDIA]), gpu(2, mig=[HALF]), gpu(3, mig=[])
    assert offer(*gpus, strategy="mixed") == {
        "gpu": ["GPU-0"],
        "mig-3g.40gb": ["MIG-1-0", "MIG-2-0"],
        "mig-1g.10gb.me": ["MIG-1-1"],
    }
    [problem] = problems(*gpus, strategy="mixed")
    assert "(0000:03:00.0) is not on offer: it is in MIG mode and has no instances" in problem


def test_single_is_whole_gpus_where_there_is_no_mig():
    assert offer(gpu(0), gpu(1), strategy="single") == {"gpu": ["GPU-0", "GPU-1"]}


@pytest.mark.parametrize("odd", [None, [], [HALF], [SMALL, HALF]])
def test_single_leaves_out_the_gpu_that_differs(odd):
    gpus = gpu(0, mig=odd), gpu(1, mig=[SMALL, SMALL]), gpu(2, mig=[SMALL])
    assert offer(*gpus, strategy="single") == {"gpu": ["MIG-1-0", "MIG-1-1", "MIG-2-0"]}
    [problem] = problems(*gpus, strategy="single")
    assert "(0000:00:00.0) is not on offer" in problem


def test_single_leaves_it_out_also_when_something_else_is_wrong_with_it():
    odd = gpu(2, mig=[HALF, HALF], nvml=NvmlState.FAILED)
    assert offer(gpu(0), gpu(1), odd, strategy="single") == {"gpu": ["GPU-0", "GPU-1"]}


@pytest.mark.parametrize(("rename", "name"), [(False, "mig-3g.40gb"), (True, "mig-3g.40gb.shared")])
def test_replicas_multiply_only_the_resource_that_is_named(rename, name):
    replicas = {"nvidia.com/mig-3g.40gb": 2}
    assert offer(
        gpu(0), gpu(1, mig=[HALF]), strategy="mixed", replicas=replicas, rename=rename
    ) == {
        "gpu": ["GPU-0"],
        name: ["MIG-1-0::0", "MIG-1-0::1"],
    }


def test_a_prebound_gpu_has_its_own_resource_and_no_replicas():
    replicas = {"nvidia.com/gpu": 2, f"nvidia.com/{VFIO}": 2}
    assert offer(gpu(0, driver="vfio-pci"), gpu(1), replicas=replicas) == {
        VFIO: ["0000:00:00.0"],
        "gpu": ["GPU-1::0", "GPU-1::1"],
    }


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("TU104GL [Tesla T4]", "TU104GL_TESLA_T4"),
        ("AD102GL [L40 / L40S]", "AD102GL_L40_L40S"),
        ("GH100[H100 SXM5 80GB]", VFIO),
        (None, "2330"),
    ],
)
def test_a_vfio_resource_is_named_after_the_product(product, name):
    named = structs.replace(gpu(0), card=card(0, product=product))
    assert vfio_resource(named) == f"nvidia.com/{name}"


@pytest.mark.parametrize(
    "other",
    [
        gpu(1, role={"api": "dra"}),
        gpu(1, role={"api": "dra"}, driver="vfio-pci"),
        gpu(1, role={"exclude": True}),
        gpu(1, role={"passthrough": "never"}, driver="vfio-pci"),
        gpu(1, driver="nouveau"),
        gpu(1, facts=None, nvml=NvmlState.FIRST_QUERY),
    ],
)
def test_a_gpu_that_is_not_ours_to_give_is_not_listed(other):
    assert offer(gpu(0), other) == {"gpu": ["GPU-0"]}


def test_a_gpu_that_has_lost_its_driver_stays_as_unhealthy():
    assert offer(gpu(0, driver=None), gpu(1)) == {"gpu": ["!GPU-0", "GPU-1"]}


def test_indexes_count_the_gpus_that_nvml_sees():
    gpus = gpu(0, driver="vfio-pci"), gpu(1, role={"api": "dra"}), gpu(2), gpu(3, mig=[HALF] * 2)
    resources = build(*gpus, strategy="mixed")[0].values()
    indexes = {name: u.index for r in resources for name, u in r.units.items() if u.index}
    assert indexes == {"GPU-2": "1", "MIG-3-0": "2:0", "MIG-3-1": "2:1"}


@pytest.mark.parametrize(
    ("driver", "held_as", "expected"),
    [
        ("nvidia", "GPU-0", {"gpu": ["GPU-0"]}),
        ("nvidia", "0000:00:00.0", {"gpu": ["!GPU-0"]}),
        ("vfio-pci", "GPU-0", {VFIO: ["!0000:00:00.0"]}),
        ("vfio-pci", "0000:00:00.0", {VFIO: ["0000:00:00.0"]}),
    ],
)
def test_a_gpu_rebound_under_a_pod_goes_to_nobody_else(driver, held_as, expected):
    assert offer(gpu(0, driver=driver, pods=("a/b",)), holders={held_as: ["a/b"]}) == expected


def test_the_node_is_not_ready_before_there_is_anything_to_register():
    [problem] = build(gpu(0, facts=None, nvml=NvmlState.FIRST_QUERY))[1]
    assert problem.blocking
    assert problems(gpu(0, facts=None, nvml=NvmlState.FIRST_QUERY), gpu(1)) == []
