import json
from pathlib import Path

import pytest

from plugin.cli import validate

EXAMPLES = sorted(map(str, (Path(__file__).parents[2] / "examples").rglob("*.yaml")))
NODE, PLUGIN, MANIFEST = "node configuration", "device-plugin configuration", "manifest"
SLICING = "version: v1\nsharing: {timeSlicing: {resources: [{name: gpu, replicas: %d}]}}"
MPS = {"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}}


def manifest(kind="ResourceClaim", driver="gpu.nvidia.com", **fields):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **fields}
    spec = {"config": [{"opaque": {"driver": driver, "parameters": parameters}}]}
    spec = spec if kind == "DeviceClass" else {"devices": spec}
    spec = {"spec": spec} if kind == "ResourceClaimTemplate" else spec
    return json.dumps({"kind": kind, "metadata": {"name": "job"}, "spec": spec})


def config_map(text):
    return json.dumps({"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"f": text}})


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def check(text):
        Path("f.yaml").write_text(text)
        status = validate.run("validate", ["f.yaml", "-o", "json"])
        [result] = json.loads(capsys.readouterr().out)["files"]
        assert status == bool(result["errors"]) == validate.run("validate", ["f.yaml"])
        assert max(map(len, capsys.readouterr().out.splitlines())) <= 100
        return result

    return check


def test_the_examples_are_valid(capsys):
    assert validate.run("validate", EXAMPLES) == 0
    assert capsys.readouterr().out.count(MANIFEST) == len(EXAMPLES) > 0


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("gpus:\n- {select: 0000:01:00.0, shares: 8}", NODE),
        (SLICING % 2, PLUGIN),
        (manifest(sharing=MPS), MANIFEST),
        (manifest(driver="other.example.com", anything=1), MANIFEST),
        (config_map("gpus: []"), MANIFEST),
        (config_map("flags: [someone, else's]"), MANIFEST),
    ],
)
def test_a_good_file(check, text, kind):
    assert check(text) == {"file": "f.yaml", "kind": kind, "errors": [], "warnings": []}


@pytest.mark.parametrize(
    ("text", "kind", "error"),
    [
        ("", NODE, "f.yaml: the file is empty"),
        ("gpus: [", "unknown", "f.yaml:1:8: not valid YAML"),
        ("gpus:\n- {select: x, mig: on}", NODE, "f.yaml:2:20: 'on' is not one of static, dynamic"),
        (
            "gpus:\n- {select: '*', shares: 2}\n- {select: 4a:00.0, passthrough: on-demand}",
            NODE,
            "f.yaml:3:3: `passthrough: on-demand` conflicts with `shares: 2` from f.yaml:2:3",
        ),
        ("gpus:\n- {select: gpu-0, mig: dynamic}", NODE, "f.yaml:2:12: 'gpu-0' is a device name"),
        (manifest(**{"\u201csharing\u201d": MPS}), MANIFEST, "unknown field `\u201csharing"),
        (config_map("gpus: [{select: 0}]"), MANIFEST, "f:1:17: '0' selects by index"),
        (SLICING % 1, PLUGIN, "'1' is not a whole number from 2"),
        (manifest(sharng=MPS), MANIFEST, "f.yaml:1:1: ResourceClaim job: spec.devices.config[0]"),
        (manifest("ResourceClaimTemplate", sharing={}), MANIFEST, "spec.spec.devices.config[0]"),
        (manifest("DeviceClass", sharng=MPS), MANIFEST, "unknown field `sharng`"),
        (f"{manifest()}\n---\n{manifest(x=1)}", MANIFEST, "f.yaml:3:1"),
        (f'{{"kind": "List", "items": [{manifest(x=1)}]}}', MANIFEST, "unknown field `x`"),
        (manifest(**{"\ud800": 1}), MANIFEST, "ResourceClaim job"),
        (manifest(x=1).replace("job", r"\ud800"), MANIFEST, "ResourceClaim \ufffd"),
        ("apiVersion: v1", MANIFEST, "no `kind`"),
        (config_map("gpus: [{exclude: true}]"), MANIFEST, "ConfigMap c: f:1:8"),
        (config_map('{"gpus": [{"exclude": true}]}'), MANIFEST, "no `select`"),
        (config_map("version: v1\nflags: {migStrategy: all}"), MANIFEST, "'all' is not one of"),
        (config_map("flags: {migStrategy: all}\nversion: v1"), MANIFEST, "'all' is not one of"),
    ],
)
def test_a_bad_file(check, text, kind, error):
    result = check(text)
    assert result["kind"] == kind
    assert error in result["errors"][0]


def test_a_key_that_the_device_plugin_passes_over_is_a_warning(check):
    result = check("version: v1\nflags: {migStratgy: mixed}")
    assert result["errors"] == []
    assert "'migStratgy' has no effect" in result["warnings"][0]


def test_every_file_is_checked_whichever_cannot_be_read(tmp_path, capsys):
    assert validate.run("validate", [str(tmp_path), "no\udcffne", EXAMPLES[0], "-o=json"]) == 1
    files = json.loads(capsys.readouterr().out)["files"]
    assert [[e[:11] for e in file["errors"]] for file in files] == [["cannot read"]] * 2 + [[]]
