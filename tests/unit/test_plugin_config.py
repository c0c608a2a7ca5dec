"""The flags of `nvidia-device-plugin`, its `version: v1` file, and the `api` role."""

import json
import re
from pathlib import Path

import pytest
import yaml

from plugin.cli.parsing import UsageError
from plugin.config.node_config import Identity, parse_node_config
from plugin.config.plugin_config import Replication, parse_plugin_config
from plugin.model.errors import PluginError
from plugin.model.roles import Role
from tests.support.offers import settings

FULL = """\
version: v1
flags:
  migStrategy: mixed
  failOnInitError: false
  nvidiaDriverRoot: /run/nvidia/driver/
  nvidiaDevRoot: /
  gdrcopyEnabled: true
  gdsEnabled: true
  mofedEnabled: true
  mpsRoot: /run/nvidia/mps
  deviceDiscoveryStrategy: nvml
  gfd: {oneshot: false}
  plugin:
    containerDriverRoot: /host
    passDeviceSpecs: true
    deviceListStrategy: [cdi-cri, envvar]
    deviceIDStrategy: index
    sharedDevicesAllocationPolicy: packed
    cdiAnnotationPrefix: example.com/
    nvidiaCTKPath: /opt/nvidia-ctk
sharing:
  mps: {}
  timeSlicing:
    renameByDefault: true
    resources:
    - {name: gpu, replicas: 4}
    - {name: nvidia.com/mig-1g.10gb, replicas: 2}
imex: {channelIDs: []}
"""
SAME_FLAGS = """
--mig-strategy mixed --fail-on-init-error=false --driver-root /run/nvidia/driver --dev-root /
--gdrcopy-enabled --gds-enabled --mofed-enabled --driver-root-ctr-path /host --pass-device-specs
--device-list-strategy cdi-cri --device-list-strategy envvar --device-id-strategy index
--shared-devices-allocation-policy packed --cdi-annotation-prefix example.com/
--nvidia-ctk-path /opt/nvidia-ctk
"""


def parse(text):
    return parse_plugin_config(text.encode(), "file")


def sliced(*resources):
    return f"sharing: {{timeSlicing: {{resources: [{', '.join(resources)}]}}}}"


def test_each_key_means_what_its_flag_does():
    file, flagged = parse(FULL), settings(*SAME_FLAGS.split())
    replicas = {"nvidia.com/gpu": 4, "nvidia.com/mig-1g.10gb": 2}
    assert file.ignored == ()
    assert file.values == {
        "replication": Replication(replicas, rename=True),
        **{field: getattr(flagged, field) for field in flagged.given},
    }


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(yaml.safe_load(FULL), indent="\t"),
        "\ufeff" + FULL.replace("\n", "\r\n"),
        FULL.replace("deviceIDStrategy", "deviceIdStrategy").replace("true", "True"),
        FULL.replace("version: v1", "---"),
        re.sub(r": ([\w/][\w/.-]*)", ": \u201c\\1\u201d", FULL),
        re.sub(r'"(.*?)"', "\u201c\\1\u201d", json.dumps(yaml.safe_load(FULL))),
        FULL.replace("cdi-cri", "cdi\N{EN DASH}cri").replace("mig-", "mig\N{NON-BREAKING HYPHEN}"),
    ],
    ids=["json", "windows", "letter-case", "no-version", "curly", "curly-json", "dashes"],
)
def test_other_spellings_mean_the_same(text):
    assert parse(text) == parse(FULL)


def test_a_whole_number_may_have_a_point():
    assert parse(FULL.replace("replicas: 4", "replicas: 4.0")) == parse(FULL)


def test_keys_that_a_chart_left_blank_set_nothing():
    assert parse("version: v1\nflags: {migStrategy: '', plugin: null}\nsharing:").values == {}


def test_unknown_keys_are_passed_over_and_named():
    file = parse("resources: {}\n" + sliced("{name: gpu, replicas: 2, devices: all}"))
    assert file.values == {"replication": Replication({"nvidia.com/gpu": 2})}
    assert [text.split("'")[1] for text in file.ignored] == ["resources", "devices"]


@pytest.mark.parametrize("name", ["nvidia.com/gpus", "nvidia.com/gpu.shared", "mig-1g.10gb+me"])
def test_a_resource_that_cannot_exist_is_reported(name):
    [report] = parse(sliced(f"{{name: {name}, replicas: 2}}")).ignored
    assert f"{name}' is never shared" in report


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "empty"),
        ("version: v2", "file:1:10: 'v2' is not one of v1"),
        ("flags: {gdsEnabled: maybe}", "not true or false"),
        ("flags: {nvidiaDriverRoot: run}", "not an absolute path"),
        ("flags: {deviceDiscoveryStrategy: tegra}", "'tegra'"),
        ("flags: {plugin: {deviceListStrategy: []}}", "one or more"),
        ("flags: {plugin: {deviceListStrategy: [envvar, cdi]}}", "'cdi'"),
        ("imex: {channelIDs: [0]}", "IMEX channels are not supported"),
        ("sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}", "`sharing.mps` is not"),
        (sliced("{name: gpu}"), "both `name` and `replicas`"),
        (sliced("{name: gpu, replicas: 1}"), "from 2 to 1024"),
        (sliced("{name: gpu, replicas: 2}", "{name: nvidia.com/gpu, replicas: 3}"), "twice"),
    ],
)
def test_a_fault_is_named(text, named):
    with pytest.raises(PluginError, match=named):
        parse(text)


def test_a_flag_beats_a_variable_which_beats_the_file():
    file = parse(FULL)
    assert settings("--mig-strategy=none", MIG_STRATEGY="single").under(file).mig_strategy == "none"
    assert settings(MIG_STRATEGY="none").under(file).mig_strategy == "none"
    assert settings(MIG_STRATEGY="").under(file).mig_strategy == "mixed"


def test_defaults_are_nvidias():
    expected = {
        "mig_strategy": "none",
        "fail_on_init_error": True,
        "pass_device_specs": False,
        "device_list_strategy": ("envvar",),
        "device_id_strategy": "uuid",
        "shared_devices_allocation_policy": "distributed",
        "cdi_annotation_prefix": "cdi.k8s.io/",
        "cdi_root": Path("/var/run/cdi"),
        "kubelet_socket": Path("/var/lib/kubelet/device-plugins/kubelet.sock"),
        "default_role": Role(api="device-plugin"),
    }
    assert {field: getattr(settings(), field) for field in expected} == expected
    assert settings("--kubelet-socket=").kubelet_socket is None


def test_nvidias_other_variables_are_read():
    chosen = settings(CONTAINER_DRIVER_ROOT="/host", NVIDIA_CTK_PATH="/opt/nvidia-ctk")
    assert (chosen.container_driver_root, chosen.nvidia_cdi_hook_path) == (
        "/host",
        "/opt/nvidia-ctk",
    )


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        ("DEVICE_LIST_STRATEGY", "envvar,cdi", "expected one of"),
        ("DEVICE_LIST_STRATEGY", ",", "expected one of"),
        ("DEVICE_DISCOVERY_STRATEGY", "tegra", "auto, nvml"),
        ("IMEX_CHANNEL_IDS", "0", "IMEX channels are not supported"),
        ("GPU_API", "dra", "device-plugin"),
    ],
)
def test_what_we_lack_is_refused_by_name(variable, value, named):
    with pytest.raises(UsageError, match=f"{variable} is .*{named}"):
        settings(**{variable: value})


def role(*entries, **default):
    text = "gpus:\n" + "".join(f"- {{select: '*', {entry}}}\n" for entry in entries)
    config = parse_node_config(text.encode(), "roles")
    return config.role_of(Identity("0000:01:00.0"), Role(**default))


def test_the_device_plugin_and_on_demand_passthrough_conflict_in_the_file():
    with pytest.raises(PluginError, match=r"roles:3:3: .* `api: device-plugin` from roles:2:3"):
        role("api: device-plugin", "passthrough: on-demand")
    with pytest.raises(PluginError, match="from the command's default"):
        role("passthrough: on-demand", api="device-plugin")
    mended = role("api: device-plugin", "passthrough: on-demand", "api: dra")
    assert mended == Role(passthrough="on-demand")


def test_node_wide_on_demand_passes_over_a_device_plugin_gpu():
    assert role("api: device-plugin", passthrough="on-demand") == Role(api="device-plugin")
    assert role(api="device-plugin", passthrough="on-demand") == Role(api="device-plugin")
