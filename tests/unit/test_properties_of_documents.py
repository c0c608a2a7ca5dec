"""What people and the API server send gives a value or our own error, whatever it is."""

import json
import re
from contextlib import suppress

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from plugin.cli import flags, gates
from plugin.cli.parsing import Parser, UsageError, parse_flags
from plugin.cli.validate import Result, check
from plugin.config.document import read_document
from plugin.config.node_config import parse_node_config
from plugin.config.plugin_config import parse_plugin_config
from plugin.kube.webhook import review
from plugin.model import DRIVER_NAME
from plugin.model.checkpoint import checksum, parse_checkpoint
from plugin.model.claim import Claim, parse_claim
from plugin.model.claim_ref import ClaimRef
from plugin.model.device import to_version
from plugin.model.errors import PluginError
from plugin.model.gpu import parse_address
from plugin.model.opaque import API_VERSION, decode_config
from plugin.model.quantity import parse_quantity
from tests.support.fuzzing import garbled, quick, reshaped, values, words

_MPS = {
    "defaultActiveThreadPercentage": 50,
    "defaultPinnedDeviceMemoryLimit": "1Gi",
    "defaultPerDevicePinnedMemoryLimit": {"0": "2Gi"},
}
CONFIGS = [
    {"apiVersion": API_VERSION, "kind": kind, **body}
    for kind, body in [
        ("GpuConfig", {"sharing": {"strategy": "MPS", "mpsConfig": _MPS}}),
        ("MigDeviceConfig", {"sharing": {"strategy": "TimeSlicing"}}),
        ("VfioDeviceConfig", {"iommu": {"backendPolicy": "PreferIommuFD"}}),
    ]
]
MANIFEST = {
    "kind": "ResourceClaim",
    "metadata": {"name": "a"},
    "spec": {
        "devices": {"config": [{"opaque": {"driver": DRIVER_NAME, "parameters": CONFIGS[0]}}]}
    },
}
ROLES = {"gpus": [{"select": ["0000:4a:00.0", "*H100*"], "shares": 8, "exclude": False}]}
PLUGIN = {
    "version": "v1",
    "flags": {"nvidiaDriverRoot": "/run", "plugin": {"deviceListStrategy": ["envvar"]}},
    "sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 4}]}},
}
_DEVICE = {"gpu": {"info": {"uuid": "GPU-1"}, "device": {"DeviceName": "gpu-0"}}}
CHECKPOINT = {"v2": {"preparedClaims": {"uid": {"preparedDevices": [{"devices": [_DEVICE]}]}}}}
ALL_FLAGS = (*flags.SERVE, *flags.DEVICE_PLUGIN, *flags.LOGGING, *flags.WEBHOOK)


def encode(document):
    return json.dumps(document).encode()


def nearly(*documents):
    return reshaped(*documents).map(encode) | garbled(*map(encode, documents))


def nearly_text(*samples):
    return garbled(*map(str.encode, samples)).map(lambda data: data.decode(errors="replace"))


@quick
@given(nearly_text("1.5Gi", "12e3", "-100m"))
def test_any_text_is_a_quantity_or_is_shown_one(text):
    try:
        assert isinstance(parse_quantity(text), int)
    except ValueError as error:
        assert "such as 512Mi" in str(error)


@quick
@given(st.integers(0, 2**32 - 1), st.integers(0, 255), st.integers(0, 31), st.integers(0, 7))
def test_an_address_is_the_same_in_nvmls_spelling_and_the_kernels(domain, bus, slot, function):
    rest = f"{bus:02x}:{slot:02x}.{function}"
    kernel = f"{domain:04x}:{rest}"
    assert parse_address(f"{domain:08x}:{rest}".upper()) == parse_address(kernel) == kernel
    assert parse_address(rest) == f"0000:{rest}"


@quick
@given(nearly_text("0000:4a:00.0", "550.127.08"))
def test_an_address_or_a_version_that_is_accepted_comes_out_canonical(text):
    if address := parse_address(text):
        assert re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", address)
    if version := to_version(text):
        assert re.fullmatch(r"((0|[1-9][0-9]*)\.){3}", f"{version.text}.")
        assert to_version(version.text) == version


_keys = st.text("abc:#- ", min_size=1, max_size=4).map(str.strip)
_printable = st.text(st.characters(max_codepoint=0xFFFF, codec="utf-8"), max_size=6)
_leaves = st.none() | st.booleans() | st.integers(-(10**17), 10**17) | _printable


@quick
@given(st.dictionaries(_keys, _leaves | st.lists(_leaves, max_size=3), max_size=3))
def test_a_document_survives_a_round_trip(document):
    assert read_document(encode(document), "f").value() == document


@quick
@given(garbled(b"a: &x {b: [1, 2.5, 'c']}\nd:\n  <<: *x\n  e: |\n    text\n", b"\xff\xfea\0:\0"))
def test_any_bytes_are_a_document_or_an_error_that_names_the_file(data):
    try:
        if root := read_document(data, "the-file"):
            root.value()
    except PluginError as error:
        assert str(error).startswith("the-file")


@quick
@given(nearly(ROLES), nearly(PLUGIN))
def test_a_configuration_file_is_read_or_is_named_in_the_error(roles, plugin):
    for read in (
        lambda: parse_node_config(roles, "the-file").check(),
        lambda: parse_plugin_config(plugin, "the-file"),
    ):
        try:
            read()
        except PluginError as error:
            assert str(error).startswith("the-file")


@quick
@given(nearly(MANIFEST, {"kind": "List", "items": [{"kind": "ConfigMap", "data": {"a": "gpus:"}}]}))
def test_validate_gives_a_result_for_anything(data):
    check(data, result := Result("the-file"))
    assert all(error.startswith("the-file") for error in result.errors)


@quick
@given(reshaped(*CONFIGS))
def test_opaque_configuration_that_is_accepted_survives_a_round_trip(parameters):
    try:
        config = decode_config(parameters, "here")
    except PluginError as error:
        assert str(error).startswith("here: ")
    else:
        again = {"apiVersion": API_VERSION, **msgspec.to_builtins(config)}
        assert decode_config(again, "here") == config


@quick
@given(nearly({"request": {"uid": "u", "object": MANIFEST}}))
def test_the_webhook_answers_any_body(body):
    status, answer, _ = review(body)
    assert status == 400 or isinstance(json.loads(answer)["response"]["allowed"], bool)


@quick
@given(st.just("gpu/a") | words, words, st.sampled_from(CONFIGS) | reshaped(*CONFIGS) | values)
def test_a_claim_that_is_accepted_survives_being_stored(request, device, parameters):
    """The API server vouches for the shape of all but the parameters."""
    result = {"request": request, "driver": DRIVER_NAME, "pool": "node", "device": device}
    entry = {"source": "FromClaim", "opaque": {"driver": DRIVER_NAME, "parameters": parameters}}
    stored = {
        "metadata": {"uid": "u"},
        "spec": {"devices": {"requests": [{"name": "gpu", "firstAvailable": [{"name": "a"}]}]}},
        "status": {"allocation": {"devices": {"results": [result], "config": [entry]}}},
    }
    with suppress(PluginError):
        claim = parse_claim(ClaimRef("default", "c", "u"), stored, "node")
        assert msgspec.json.decode(msgspec.json.encode(claim), type=Claim) == claim
        assert ".." not in request.split("/")


@quick
@given(nearly(CHECKPOINT, {"checksum": 1, "v1": CHECKPOINT["v2"]}))
def test_any_bytes_are_a_checkpoint_or_our_error(data):
    with suppress(PluginError):
        for claim in (parse_checkpoint(data).claims or {}).values():
            claim.devices()


@quick
@given(words)
def test_a_checkpoint_is_intact_until_it_is_edited(boot_id):
    body = {"checksum": 0, "nodeBootID": boot_id}
    body["checksum"] = checksum(body)
    assert parse_checkpoint(encode({"v2": body})).intact
    assert not parse_checkpoint(encode({"v2": body | {"nodeBootID": f"{boot_id}x"}})).intact


@quick
@given(st.dictionaries(st.sampled_from((*gates.ON_BY_DEFAULT, *gates.OPT_IN)), st.booleans()))
def test_gates_survive_a_round_trip(chosen):
    assert gates.parse_gates("".join(f"{name}={on}," for name, on in chosen.items())) == chosen


@quick
@given(words | nearly_text("DynamicMIG=true", "63=reset,1=ignore", "[::1]:8080", "/a:/b", "2.5s"))
@example("--")
def test_every_flag_takes_any_text_or_names_itself(text):
    for flag in ALL_FLAGS:
        try:
            parse_flags(Parser("gpu-dra", ""), [flag], [f"--{flag.name}={text}"], {})
        except UsageError as error:
            assert flag.name in str(error)
