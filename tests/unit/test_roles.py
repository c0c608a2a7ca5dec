"""How the entries of a node configuration, and the flags, add up to each GPU's role."""

import json

import pytest

from plugin.config.node_config import Identity, parse_node_config
from plugin.model.errors import PluginError
from plugin.model.roles import Role

H100 = Identity("0000:4a:00.0", ("GPU-5d0c0a3e",), ("NVIDIA H100 80GB HBM3",))
CONFLICTS = [
    ("api: device-plugin", "passthrough: on-demand"),
    ("api: device-plugin", "mig: dynamic"),
    ("api: device-plugin", "shares: 8"),
    ("shares: 8", "passthrough: on-demand"),
]


def role(text, **default):
    return parse_node_config(text.encode(), "roles.yaml").role_of(H100, Role(**default))


@pytest.mark.parametrize(
    "select", ["0000:4A:00.0", "4A:00.0", "00000000:4a:00.0", " 4a:00.0 ", "GPU-5D0C0A3E"]
)
@pytest.mark.parametrize(
    "template",
    [
        "gpus:\n- select: %s\n  shares: 8\n",
        "\ufeffgpus:\r\n- select: '%s'\r\n  shares: '8'\r\n",
        'gpus: [{select: ["%s"], shares: 08}]',
        '{"gpus": [{"select": "%s", "shares": 8.0}]}',
        "gpus:\n\xa0\xa0-\xa0select:\xa0%s\n\xa0\xa0\xa0\xa0shares:\xa08",
        "\ufeff" + json.dumps({"gpus": [{"select": "%s", "shares": 8}]}, indent="\t"),
    ],
)
def test_a_selector_is_read_as_people_type_it(template, select):
    assert role(template % select) == Role(shares="8")


def test_values_ignore_letter_case():
    text = "gpus: [{select: '*', mig: Dynamic, shares: MEMORY, passthrough: Never, api: DRA}]"
    assert role(text) == Role(mig="dynamic", shares="memory", passthrough="never")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("gpus: [{select: x, shares: 0}]", "1:28: shares is '0'"),
        ("gpus: [{select: x, shares: 2.5}]", "1:28: shares is '2.5'"),
        ("gpus: [{select: x, shares: }]", "1:27: shares is ''"),
        ("gpus: [{select: x, passthrough: true}]", "1:33: 'true' is not one of"),
        ("gpus: []\ngpus: []", "2:1: 'gpus' is given twice"),
        ('{"gpus": [{"select": "x",\r\n"select": "y"}]}', "2:1: 'select' is given twice"),
        ("gpus: [{select: x, shares: 2, api: device-plugin}]", "1:8: `shares: 2` conflicts"),
    ],
)
def test_an_error_gives_the_file_and_the_place(text, error):
    with pytest.raises(PluginError, match=f"^roles.yaml:{error}"):
        role(text)


@pytest.mark.parametrize(("first", "second"), CONFLICTS)
def test_entries_that_conflict_on_one_gpu_are_both_named(first, second):
    text = f"gpus:\n- {{select: '*H100*', {first}}}\n- {{select: 4a:00.0, {second}}}\n"
    message = f"^roles.yaml:3:3: `{second}` conflicts with `{first}` from roles.yaml:2:3"
    with pytest.raises(PluginError, match=message):
        role(text)
    assert role(text.replace("4a", "4b")) == role(f"gpus: [{{select: '*', {first}}}]")


def test_a_later_entry_can_resolve_a_conflict():
    text = "gpus: [{select: '*', shares: 8}, {select: 4a:00.0, shares: disabled, %s}]"
    assert role(text % "passthrough: on-demand") == Role(passthrough="on-demand")


def test_a_node_wide_flag_passes_over_a_gpu_that_it_conflicts_with():
    flags = {"passthrough": "on-demand", "mig": "dynamic", "shares": "4"}
    assert role("gpus: [{select: '*', api: device-plugin}]", **flags) == Role(api="device-plugin")
    assert role("gpus: [{select: '*', shares: 2}]", passthrough="on-demand") == Role(shares="2")


def test_an_alias_bomb_of_one_long_value_is_refused():
    with pytest.raises(PluginError, match="too large"):
        role(f"gpus: [{{select: [&a {'x' * 20_000}{', *a' * 1000}]}}]")
