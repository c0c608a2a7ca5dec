import pytest

from plugin.model.claim import POD_CLAIM_NAME, Allocation, parse_claim
from plugin.model.claim_ref import ClaimRef
from plugin.model.device import DeviceType
from plugin.model.errors import PluginError
from plugin.model.opaque import API_VERSION

REF = ClaimRef("default", "job", "d39c3cb8-7b47-4e5d-bc2e-a73785a26def")


def result(**fields):
    return {"request": "a", "driver": "gpu.nvidia.com", "pool": "node", "device": "gpu-0"} | fields


def entry(*requests, source="FromClaim", driver="gpu.nvidia.com", kind="GpuConfig", **fields):
    parameters = {"apiVersion": API_VERSION, "kind": kind, **fields}
    opaque = {"driver": driver, "parameters": parameters}
    return {"source": source, "opaque": opaque} | ({"requests": list(requests)} if requests else {})


def sliced(interval, *requests, **options):
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
    return entry(*requests, sharing=sharing, **options)


def stored(*results, config=(), **metadata):
    devices = {"results": list(results), "config": list(config)}
    return {"metadata": {"uid": REF.uid} | metadata, "status": {"allocation": {"devices": devices}}}


def config_of(request, entries):
    claim = parse_claim(REF, stored(result(request=request), config=entries), "node")
    return claim.config_for(claim.allocations[0], DeviceType.GPU)


def test_only_our_results_are_taken_with_their_access_and_share():
    claim = stored(
        result(driver="nic.example.com", pool="rack"),
        result(request="a/big", adminAccess=True, tolerations=[]),
        result(device="gpu-1", adminAccess=None, shareID="s"),
        annotations={POD_CLAIM_NAME: "gpus"},
    )
    parsed = parse_claim(REF, claim, "node")
    assert parsed.allocations == (
        Allocation("a/big", "gpu-0", admin=True),
        Allocation("a", "gpu-1", share_id="s"),
    )
    assert parsed.allocations[0].parent_request == "a"
    assert parsed.pod_claim_name == "gpus"


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (stored(result(), uid="newer"), "created again .UID newer"),
        ({"metadata": {"uid": REF.uid}}, "not allocated"),
        ({"metadata": {"uid": REF.uid}, "status": {}}, "not allocated"),
        (stored(result(pool="elsewhere")), "allocated on node 'elsewhere'"),
        (stored(result(request="../a")), "the request"),
        (stored(result(request="a/b/c")), "the request"),
        (stored(result(), annotations={POD_CLAIM_NAME: "../etc"}), "the annotation"),
        (
            stored(result(), config=[entry(), entry(source="FromClass", typo=1)]),
            r"config\[1\] \(from the DeviceClass\).*typo",
        ),
    ],
)
def test_a_claim_that_cannot_be_prepared_says_why(claim, message):
    with pytest.raises(PluginError, match=message):
        parse_claim(REF, claim, "node")


@pytest.mark.parametrize("field", ["namespace", "name", "uid"])
@pytest.mark.parametrize("text", ["", "..", "a/b", "a\0", "a\n", "a?watch=1", "a" * 254])
def test_a_name_unfit_for_a_path_is_refused(field, text):
    with pytest.raises(PluginError, match=f"(?i)the (claim )?{field} "):
        ClaimRef(**{"namespace": "a", "name": "a.b", "uid": "a"} | {field: text}).validate()


@pytest.mark.parametrize(
    ("name", "entries", "interval"),
    [
        ("a", [], None),
        ("a", [sliced("Short"), sliced("Long")], "Long"),
        ("a", [sliced("Short", "a"), sliced("Long")], "Long"),
        ("a", [sliced("Long"), sliced("Short", "a", source="FromClass")], "Long"),
        ("a", [sliced("Long", source="FromClass"), entry()], None),
        ("a", [sliced("Long"), sliced("Short", "b")], "Long"),
        ("a", [sliced("Long"), sliced("Nonsense", driver="nic.example.com")], "Long"),
        ("a", [sliced("Long"), entry(kind="VfioDeviceConfig")], "Long"),
        ("a/big", [sliced("Long", "a")], "Long"),
        ("a/big", [sliced("Short", "a"), sliced("Long", "a/big")], "Long"),
        ("a/big", [sliced("Long", "a/small"), sliced("Long", "big")], None),
        ("ab", [sliced("Long", "a")], None),
    ],
)
def test_a_device_takes_the_last_entry_that_applies_whole(name, entries, interval):
    sharing = config_of(name, entries).sharing
    assert (sharing and sharing.time_slicing_config.interval) == interval


@pytest.mark.parametrize("name", ["a", "a/big"])
def test_an_entry_of_the_wrong_kind_is_an_error_if_it_names_the_request(name):
    with pytest.raises(PluginError, match="gpu-0 is a gpu device; use GpuConfig"):
        config_of(name, [entry("a", kind="VfioDeviceConfig")])
