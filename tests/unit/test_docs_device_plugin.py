"""The device plugin's page says what the code does."""

import re
from pathlib import Path

import yaml

from plugin.cli import flags
from plugin.config import plugin_config
from plugin.config.node_config import parse_node_config

PAGE = (Path(__file__).parents[2] / "docs/device-plugin.md").read_text()


def table(header):
    """Each row's cells, as the lists of what they quote."""
    rows = PAGE.partition(header)[2].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall("`(.*?)`", cell) for cell in row.split("|")[1:-1]] for row in rows]


OWN, SHARED = table("| Flag | Variable |"), table("| Flag | Here also |")


def test_every_flag_is_listed_with_its_variable_and_default():
    assert [row[:3] for row in OWN] == [
        [[f"--{flag.name}"], list(flag.environment), [flag.default] if flag.default else []]
        for flag in (*flags.DEVICE_PLUGIN, flags.FAIL_ON_INIT_ERROR)
    ]
    assert [f.name for f in flags.DEVICE_PLUGIN_INERT if f"`--{f.name}`" not in PAGE] == []


def test_nvidias_spellings_are_listed():
    assert [row[:3] for row in SHARED] == [
        [
            [f"--{name}"],
            [*(f"--{a}" for a in own.get("aliases", ())), *own.get("variables", ())[1:]],
            [own["default"]] if "default" in own else [],
        ]
        for name, own in flags.NVIDIA_SPELLINGS.items()
    ]


def test_every_key_is_listed_beside_its_flag():
    listed = {key: row[0][0][2:].replace("-", "_") for row in OWN + SHARED for key in row[3]}
    assert listed == {
        prefix + key: field
        for prefix, keys in (("", plugin_config._FLAGS), ("plugin.", plugin_config._PLUGIN_FLAGS))
        for key, (field, _) in keys.items()
    }


def test_the_examples_are_valid():
    sharing, kubevirt, roles = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    file = plugin_config.parse_plugin_config(sharing.encode(), "example")
    replication = plugin_config.Replication({"nvidia.com/gpu": 4}, True, True)
    assert file == plugin_config.PluginFile({"replication": replication})
    assert yaml.safe_load(kubevirt)["spec"]["configuration"]["permittedHostDevices"]
    assert parse_node_config(roles.encode(), "example").rules[0].settings["api"] == "device-plugin"
