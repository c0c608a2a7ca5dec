"""Device-plugin mode, roles and node groups."""

import itertools

import pytest
import yaml

from plugin.config.node_config import Identity, parse_node_config
from plugin.config.plugin_config import PluginFile, Replication, parse_plugin_config
from plugin.model.roles import Role
from tests.chart.pods import file_named_by, host_paths
from tests.rigs.cluster.layout import REPOSITORY

ADDRESS = "0000:4a:00.0"
GROUPS = [
    {"name": "vms", "nodeSelector": {"a": "1", "b": "1"}, "gpus": []},
    {"name": "x" * 30, "nodeSelector": {"b": "1", "c": "1"}, "gpus": []},
    {"name": "rest", "nodeSelector": {"a": "2"}, "gpus": []},
]


def plugin_file(objects):
    return parse_plugin_config(file_named_by("CONFIG_FILE", objects.pod("DaemonSet"), objects), "")


def pods(objects):
    """By group, with "" for the nodes in none."""
    return {
        item["metadata"]["name"].partition("kubelet-plugin")[2][1:]: item["spec"]["template"][
            "spec"
        ]
        for item in objects.of("DaemonSet")
    }


def runs_on(pod, labels):
    def holds(key, operator, values=()):
        among = labels.get(key) in values
        return {"In": among, "NotIn": not among, "Exists": key in labels}[operator]

    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = required["nodeSelectorTerms"]
    return any(all(holds(**e) for e in term["matchExpressions"]) for term in terms)


def test_device_plugin_mode_has_no_dra_no_rights_and_no_token(render):
    objects = render(api="device-plugin")

    kinds = {"ConfigMap", "DaemonSet", "ResourceQuota", "ServiceAccount"}
    assert {item["kind"] for item in objects} == kinds
    assert objects.container("DaemonSet")["command"] == ["nvidia-device-plugin"]
    assert objects.pod("DaemonSet")["automountServiceAccountToken"] is False
    defaults = {"fail_on_init_error": False, "device_list_strategy": ("cdi-cri",)}
    assert plugin_file(objects).values.items() >= defaults.items()


def test_case_34_device_plugin_mode_keeps_its_scc(render):
    binding = render("--api-versions=security.openshift.io/v1", api="device-plugin").one(
        "RoleBinding"
    )
    assert binding["roleRef"]["name"] == "system:openshift:scc:privileged"


def test_nvidias_values_reach_the_file_and_the_users_own_keys_beat_them(render):
    sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 4}]}}
    switches = "failOnInitError", "compatWithCPUManager", "gdrcopyEnabled", "gdsEnabled"
    objects = render(
        api="device-plugin",
        migStrategy="mixed",
        deviceListStrategy="envvar,cdi-annotations",
        deviceIDStrategy="index",
        devicePluginConfig={"flags": {"gdsEnabled": False}, "sharing": sharing},
        **dict.fromkeys(switches, True),
    )

    assert plugin_file(objects) == PluginFile(
        {
            "mig_strategy": "mixed",
            "fail_on_init_error": True,
            "pass_device_specs": True,
            "device_list_strategy": ("envvar", "cdi-annotations"),
            "device_id_strategy": "index",
            "gdrcopy_enabled": True,
            "gds_enabled": False,
            "mofed_enabled": False,
            "replication": Replication({"nvidia.com/gpu": 4}),
        }
    )


def test_the_install_pages_groups_get_their_own_roles_and_what_on_demand_needs(render):
    page = (REPOSITORY / "docs/install.md").read_text()
    example = page.partition("```yaml\nnodeConfig:")[2].partition("```")[0]
    objects = render(**yaml.safe_load(f"nodeConfig:{example}"))

    def summary(pod):
        config = parse_node_config(file_named_by("NODE_CONFIG", pod, objects), "")
        role = config.role_of(Identity(ADDRESS, products=("NVIDIA H100",)), Role())
        return role, pod.get("hostPID", False), "/sys" in host_paths(pod).values()

    assert {group: summary(pod) for group, pod in pods(objects).items()} == {
        "": (Role(mig="dynamic"), False, False),
        "vms": (Role(passthrough="on-demand"), True, True),
        "notebooks": (Role(shares="8"), False, False),
    }
    assert any("on-demand" in item["metadata"]["name"] for item in objects.of("DeviceClass"))


@pytest.mark.parametrize("anywhere", [False, True])
def test_a_node_gets_one_pod_of_the_first_group_that_selects_it(render, anywhere):
    found = pods(render(nodeGroups=GROUPS, kubeletPlugin={"affinity": None} if anywhere else {}))

    for values in itertools.product(["1", "2", None], repeat=3):
        labels = {key: value for key, value in zip("abc", values, strict=True) if value}
        names = [g["name"] for g in GROUPS if g["nodeSelector"].items() <= labels.items()]
        first = [*names, ""][:1]
        with_gpu = labels | {"nvidia.com/gpu.present": "true"}
        assert [name for name in found if runs_on(found[name], with_gpu)] == first
        assert [name for name in found if runs_on(found[name], labels)] == first * anywhere


def test_groups_that_cannot_be_rendered_are_refused(render):
    with pytest.raises(ValueError, match="vms twice"):
        render(nodeGroups=[GROUPS[0]] * 2)
    with pytest.raises(ValueError, match="select each group by one label"):
        render(nodeGroups=[GROUPS[0] | {"name": f"g{n}"} for n in range(20)])
