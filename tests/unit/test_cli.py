import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from plugin.cli import flags
from plugin.cli.gates import parse_gates
from plugin.cli.main import gpu_dra, gpu_kubelet_plugin
from plugin.cli.parsing import Parser, parse_flags
from tests.support.offers import settings


def parse(line="", **environ):
    known = (*flags.SERVE, *flags.LOGGING, *flags.INERT)
    return parse_flags(Parser("serve", ""), known, line.split(), environ)[0]


@pytest.fixture
def refusal(capsys):
    """The one line with which a command exits 2. With no node name, no daemon can start."""

    def refusal(*argv, command=gpu_kubelet_plugin, **environ):
        with (
            patch.object(sys, "argv", ["prog", *argv]),
            patch.dict(os.environ, environ, clear=True),
        ):
            assert command() == 2
        output = capsys.readouterr()
        assert output.out == ""
        [line] = output.err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ([], "set --node-name or NODE_NAME"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--cdi=/etc/cdi"], "--cdi=/etc/cdi"),
        (["stray\nword"], "stray word"),
        (["--cdi-root"], "--cdi-root"),
        (["--cdi-root="], "--cdi-root is ''"),
        (["--node-name=Node_1"], "--node-name is 'Node_1'"),
        (["--nvidia-driver-root=run/nvidia"], "an absolute path"),
        (["--logging-format=xml"], "text, json"),
        (["--kube-api-qps=nan"], "a number"),
        (["--rescan-interval=0"], "above 0"),
        (["-v", "loud"], "a whole number"),
        (["--feature-gates=Typo=true"], "unknown feature gate 'Typo'"),
        (["--feature-gates=DeviceMetadata"], "DeviceMetadata=true or"),
    ],
)
def test_a_bad_flag_exits_2_with_one_line(refusal, argv, named):
    assert named in refusal(*argv)
    assert named in refusal("serve", *argv, command=gpu_dra)


def test_an_unknown_command_is_answered_with_the_known_ones(refusal):
    assert "serve, devices, claims" in refusal("sevre", command=gpu_dra)


def test_a_bad_variable_is_named_rather_than_its_flag(refusal):
    assert "KUBE_API_BURST is 'many'" in refusal(KUBE_API_BURST="many")


@pytest.mark.parametrize("gate", ["FabricManagerPartitioning", "DRAListTypeAttributes"])
def test_a_gate_that_we_lack_is_refused_by_name_unless_it_is_off(refusal, gate):
    assert f"{gate} is not supported" in refusal(FEATURE_GATES=f"{gate}=true,")
    assert parse_gates(f"{gate}=false") == {gate: False}


def test_gates_are_read_as_charts_write_them():
    gates = parse(FEATURE_GATES="DeviceMetadata=false, ComputeDomainCliques=True,")["feature_gates"]
    assert gates == {"DeviceMetadata": False, "ComputeDomainCliques": True}


def test_defaults_are_the_go_drivers_but_for_throttling():
    expected = {
        "cdi_root": Path("/etc/cdi"),
        "nvidia_driver_root": "/",
        "container_driver_root": "/driver-root",
        "host_root": "/host-root",
        "kubelet_registrar_directory_path": Path("/var/lib/kubelet/plugins_registry"),
        "kubelet_plugins_directory_path": Path("/var/lib/kubelet/plugins"),
        "kube_api_qps": 0,
    }
    values = parse()
    assert {field: values[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("line", "environ", "expected"),
    [
        ("--nvidia-driver-root /a/", {"NVIDIA_DRIVER_ROOT": "/b"}, "/a"),
        ("--host_driver-root=/a", {}, "/a"),
        ("-nvidia-driver-root=auto", {}, "auto"),
        ("", {"NVIDIA_DRIVER_ROOT": "/a", "HOST_DRIVER_ROOT": "/b"}, "/a"),
        ("", {"NVIDIA_DRIVER_ROOT": "", "HOST_DRIVER_ROOT": "/b"}, "/b"),
    ],
)
def test_a_flag_or_alias_beats_a_variable_and_an_empty_variable_is_unset(line, environ, expected):
    assert parse(line, **environ)["nvidia_driver_root"] == expected


def test_the_gpu_operators_command_line_and_variables_are_accepted():
    values = parse(
        "-v 4",
        NODE_NAME="gpu-node-1",
        NAMESPACE="gpu-operator",
        IMAGE_NAME="example.com/gpu-dra:1",
        HTTP_ENDPOINT=":8080",
        HEALTHCHECK_PORT="51516",
        DRIVER_ROOT_CTR_PATH="/host",
    )
    assert values["v"] == 4
    assert (values["node_name"], values["container_driver_root"]) == ("gpu-node-1", "/host")


def test_a_gate_that_was_not_given_is_off_unless_it_is_known_to_be_on_by_default():
    chosen = settings(FEATURE_GATES="MPSSupport=false")
    gates = ("DeviceMetadata", "MPSSupport", "DynamicMIG", "FabricManagerPartitioning", "Misspelt")
    assert [gate for gate in gates if chosen.enabled(gate)] == ["DeviceMetadata"]
