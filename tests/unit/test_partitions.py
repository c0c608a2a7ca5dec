"""What is published for MIG and shares. The expected values are the Go driver's for an H100."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugin.claims.plan import placeholder_plan
from plugin.dra.slices import Features, build_slices
from plugin.host.mps import MpsFolder
from plugin.inventory.snapshot import Snapshot
from plugin.model.device import DeviceType, gpu_device, shared
from plugin.model.gpu import Facts
from plugin.model.mig import Instance, Mig, Placement, Profile
from plugin.model.partitions import dynamic_devices, static_devices
from plugin.model.topology import nvlink_domains
from plugin.sim.boards import A100, H100
from tests.support.offers import card

ENGINES = ("copyEngines", "decoders", "jpegEngines", "ofaEngines")


def facts(*instances, board=H100):
    profiles = tuple(
        Profile(
            p.id,
            p.name,
            p.size,
            p.starts,
            {"memory": p.memory_mib << 20, "multiprocessors": p.multiprocessors, "encoders": 0}
            | dict(zip(ENGINES, p.engines, strict=True)),
        )
        for p in board.profiles
    )
    made = tuple(
        Instance(Placement(*place), n, uuid=f"MIG-{n}") for n, place in enumerate(instances)
    )
    return Facts("GPU-0", 0, memory=80 * 2**30, mig=Mig(bool(made), bool(made), profiles, made))


def dynamic(number=0, known=None):
    known = known or facts()
    whole = gpu_device(f"gpu-{number}", card(number), known)
    return list(dynamic_devices(whole, card(number), known, (), mode_is_ours=False))


def specs(devices, **features):
    return list(
        build_slices(
            [d.for_slice() for d in devices], "gpu.nvidia.com", "node", "v1", Features(**features)
        ).values()
    )


def values(entries):
    return {name: entry.get("value", entry.get("string")) for name, entry in entries.items()}


def test_a_static_instance_has_the_go_drivers_name_attributes_and_capacity():
    [spec] = specs(list(static_devices("gpu-0", card(0), facts((14, 2, 2)))))
    [device] = spec["devices"]
    assert device["name"] == "gpu-0-mig-2g20gb-14-2"
    expected = {"type": "mig", "uuid": "MIG-0", "parentUUID": "GPU-0", "profile": "2g.20gb"}
    assert values(device["attributes"]).items() >= expected.items()
    assert values(device["capacity"]) == {
        "memory": "20096Mi",
        "multiprocessors": "32",
        "memorySlice2": "1",
        "memorySlice3": "1",
        "copyEngines": "2",
        "decoders": "2",
        "jpegEngines": "2",
        "encoders": "0",
        "ofaEngines": "0",
    }


def test_dynamic_devices_have_the_go_drivers_names_and_counters():
    [spec] = specs(dynamic())
    starts = {
        "1g10gb-19": "0123456",
        "1g10gb-me-20": "0123456",
        "1g20gb-15": "0246",
        "2g20gb-14": "024",
        "3g40gb-9": "04",
        "4g40gb-5": "0",
        "7g80gb-0": "0",
    }
    names = [f"gpu-0-mig-{profile}-{start}" for profile in starts for start in starts[profile]]
    assert [device["name"] for device in spec["devices"]] == ["gpu-0", *names]

    [counter_set] = spec["sharedCounters"]
    assert counter_set["name"] == "gpu-0-counter-set"
    assert values(counter_set["counters"]) == {
        "memory": "81152Mi",
        "multiprocessors": "132",
        "copy-engines": "8",
        "decoders": "7",
        "jpeg-engines": "7",
        "ofa-engines": "1",
        **{f"memory-slice-{n}": "1" for n in range(8)},
    }
    whole, smallest, *_ = spec["devices"]
    assert whole["consumesCounters"][0]["counters"] == counter_set["counters"]
    assert values(whole["capacity"])["memory"] == "81152Mi"
    assert "uuid" not in smallest["attributes"]
    assert values(smallest["consumesCounters"][0]["counters"]) == {
        "memory": "9984Mi",
        "multiprocessors": "16",
        "copy-engines": "1",
        "decoders": "1",
        "jpeg-engines": "1",
        "memory-slice-0": "1",
    }


@pytest.mark.parametrize("board", [H100, A100], ids=["H100", "A100"])
def test_the_counters_admit_exactly_the_layouts_that_the_hardware_does(board):
    _, *partitions = dynamic(known=facts(board=board))
    total, profiles = partitions[0].counter_set.counters, {p.id: p for p in board.profiles}

    def extend(chosen, rest):
        for position, device in enumerate(rest):
            group = [*chosen, device]
            used = sum((Counter(d.consumes) for d in group), Counter())
            kinds = Counter(profiles[d.placement.profile] for d in group)
            possible = (
                not any(d.placement.overlaps(device.placement) for d in chosen)
                and all(count <= kind.limit for kind, count in kinds.items())
                and sum(kind.slices for kind in kinds.elements()) <= 7
            )
            assert all(used[k] <= total[k] for k in used) == possible, [d.name for d in group]
            if possible:
                extend(group, rest[position + 1 :])

    extend([], partitions)


@pytest.mark.parametrize("apart", [False, True], ids=["1.34", "1.35"])
def test_sixteen_divisible_gpus_fit_the_servers_limits(apart):
    devices = [shared(device, "4") for number in range(16) for device in dynamic(number)]
    slices = specs(devices, counters_apart=apart)
    assert {spec["pool"]["resourceSliceCount"] for spec in slices} == {len(slices)}
    defined = [entry["name"] for spec in slices for entry in spec.get("sharedCounters", [])]
    assert defined == [f"gpu-{number}-counter-set" for number in range(16)]
    listed = [device["name"] for spec in slices for device in spec.get("devices", [])]
    assert len(set(listed)) == len(listed) == 16 * 26

    for spec in slices:
        members, sets = spec.get("devices", []), spec.get("sharedCounters", [])
        uses = [use for device in members for use in device["consumesCounters"]]
        assert all(len(device["attributes"]) + len(device["capacity"]) <= 32 for device in members)
        if apart:
            assert bool(members) != bool(sets)
            assert len(members) <= 64
            assert len(sets) <= 8
        else:
            assert {use["counterSet"] for use in uses} == {entry["name"] for entry in sets}
            assert sum(len(entry["counters"]) for entry in sets) <= 32
            assert sum(len(use["counters"]) for use in uses) <= 1024


def test_an_administrators_instance_takes_its_engines_from_every_other_placement():
    names = [device.name for device in dynamic(known=facts((20, 6, 1)))]
    assert [name for name in names if "-me-" in name] == ["gpu-0-mig-1g10gb-me-20-6"]
    assert "gpu-0" not in names


def test_an_instance_at_a_place_that_nvml_does_not_list_is_still_offered():
    assert "gpu-0-mig-1g10gb-19-7" in [device.name for device in dynamic(known=facts((19, 7, 1)))]


def policy(default, least, most, step):
    return {"default": default, "validRange": {"min": least, "max": most, "step": step}}


@pytest.mark.parametrize(
    ("mode", "policies"),
    [
        ("memory", {"memory": policy("80Gi", "1Mi", "80Gi", "1Mi")}),
        ("unlimited", {"memory": policy("0", "0", "80Gi", "1Mi")}),
        ("16", {"memory": policy("0", "0", "80Gi", "1Mi"), "shares": policy("1", "1", "16", "1")}),
    ],
)
def test_shares_have_the_go_drivers_policies(mode, policies):
    whole = gpu_device("gpu-0", card(0), replace(facts(), memory=80 * 2**30 + 5))
    [device] = specs([shared(whole, mode)])[0]["devices"]
    assert device["allowMultipleAllocations"] is True
    assert {name: entry["requestPolicy"] for name, entry in device["capacity"].items()} == policies


def test_no_capacity_of_a_shared_partition_goes_whole_to_its_first_claim():
    [device] = specs([shared(dynamic()[1], "1")])[0]["devices"]
    policies = {name: entry["requestPolicy"] for name, entry in device["capacity"].items()}
    assert policies.pop("shares") == {"default": "1", "validRange": {"min": "1", "max": "1"}}
    assert {entry["default"] for entry in policies.values()} == {"0"}


@pytest.mark.parametrize(
    ("links", "domains"),
    [
        ({"1": ["switch"], "2": ["switch"], "3": []}, {"1": "1", "2": "1"}),
        ({"1": ["3"], "2": ["4"], "3": ["4"], "4": []}, dict.fromkeys("1234", "1")),
        ({"1": ["a-cpu"], "2": ["a-cpu"]}, {}),
    ],
)
def test_case_31_gpus_that_nvlink_joins_have_one_domain_in_any_order(links, domains):
    for order in itertools.permutations(links):
        assert nvlink_domains({gpu: dict.fromkeys(links[gpu], 1) for gpu in order}) == domains


def test_an_admin_claim_whose_record_is_damaged_holds_no_partition():
    snapshot = Snapshot(names={"gpu-0": ("0000:00:00.0", DeviceType.GPU)})
    assert placeholder_plan("uid", ["gpu-0-mig-1g10gb-19-0"], snapshot).held
    assert not placeholder_plan("uid", ["gpu-0-mig-1g10gb-19-0-admin"], snapshot).held


def test_mps_gets_a_path_that_any_user_may_follow_unless_it_is_too_long(tmp_path):
    with MpsFolder(Path("/tmp")).environment() as env:
        assert env["CUDA_MPS_PIPE_DIRECTORY"] == "/tmp/pipe"
    deep = MpsFolder(tmp_path / ("x" * 100))
    deep.pipe.mkdir(parents=True)
    with deep.environment() as env:
        assert len(env["CUDA_MPS_PIPE_DIRECTORY"]) < 64
        assert deep.pipe.samefile(env["CUDA_MPS_PIPE_DIRECTORY"])
