"""What each value does, and that the install page says so."""

import json
import re
import tomllib

import pytest
import yaml

from plugin.cli import flags
from tests.chart.pods import host_paths
from tests.rigs.cluster.layout import REPOSITORY

CHART = REPOSITORY / "chart"
CERT_MANAGER = {"enabled": True, "tls": {"mode": "cert-manager"}}


def variables(objects):
    env = objects.container("DaemonSet")["env"]
    assert len({item["name"] for item in env}) == len(env)
    return {item["name"]: item.get("value") for item in env}


def with_gpus(**values):
    return {"containers": {"gpus": values}}


def leaves(schema, values, path=""):
    """Each value that the schema knows, with its default."""
    known = schema["properties"].keys() - {"global"}
    assert known == values.keys()
    for key in known:
        if "properties" in (inner := schema["properties"][key]):
            yield from leaves(inner, values[key], f"{path}{key}.")
        else:
            yield path + key, values[key]


def test_the_install_page_lists_every_value_with_its_default():
    schema = json.loads((CHART / "values.schema.json").read_text())
    defaults = dict(leaves(schema, yaml.safe_load((CHART / "values.yaml").read_text())))
    page = (REPOSITORY / "docs/install.md").read_text().partition("\n## Values\n")[2]
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE))

    assert rows.keys() == defaults.keys()
    for name, cell in rows.items():
        if cell.startswith("`"):
            assert yaml.safe_load(cell.strip("`")) == defaults[name], name
        else:  # Only a map or a list may be described in words.
            assert defaults[name] and isinstance(defaults[name], dict | list), name


def test_the_image_is_this_version_unless_a_tag_or_digest_is_given(render):
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    for tag, image in {"": f"r:{version}", "1.10": "r:1.10", "sha256:ab": "r@sha256:ab"}.items():
        assert (
            render(image={"repository": "r", "tag": tag}).container("DaemonSet")["image"] == image
        )


def test_values_become_variables_that_the_daemon_knows(render):
    found = variables(
        render(
            featureGates={"DeviceMetadata": False, "ConsumableShares": True},
            consumableShares=4,
            logVerbosity="6",
            nvidiaDriverRoot="/opt/driver",
            nvidiaCDIHookPath="/opt/hook",
            imagePullSecrets=[{"name": "a"}, {"name": "b"}],
            kubeletPlugin=with_gpus(env=[{"name": "CDI_ROOT", "value": "/mine"}]),
        )
    )

    expected = {
        "FEATURE_GATES": "ConsumableShares=true,DeviceMetadata=false",
        "CONSUMABLE_SHARES": "4",
        "V": "6",
        "NVIDIA_DRIVER_ROOT": "/opt/driver",
        "NVIDIA_CDI_HOOK_PATH": "/opt/hook",
        "IMAGE_PULL_SECRETS": "a,b",
        "CDI_ROOT": "/mine",
    }
    assert found.items() >= expected.items()
    known = (*flags.SERVE, *flags.DEVICE_PLUGIN, *flags.LOGGING, *flags.INERT)
    assert found.keys() <= {name for flag in known for name in flag.environment}


@pytest.mark.parametrize("api", ["dra", "device-plugin"])
def test_a_kubelet_directory_has_one_path_on_the_host_and_in_the_pod(render, api):
    paths = {
        "kubeletPluginsDirectoryPath": "/k0s/p",
        "kubeletRegistrarDirectoryPath": "/k0s/r",
        "kubeletDevicePluginsDirectoryPath": "/d",
    }
    objects = render(kubeletPlugin=paths, api=api)

    on_host = host_paths(objects.pod("DaemonSet"))
    mounts = {m["mountPath"]: m["name"] for m in objects.container("DaemonSet")["volumeMounts"]}
    folders = [*paths.values(), "/k0s/pod-resources"]
    assert [on_host[mounts[path]] for path in folders] == folders
    assert variables(objects)["KUBELET_SOCKET"] == "/d/kubelet.sock"
    assert variables(objects)["POD_RESOURCES_SOCKET"] == "/k0s/pod-resources/kubelet.sock"
    assert "/var/lib/kubelet" not in json.dumps(objects)


def test_ports_and_the_rollout_can_be_turned_off(render):
    off = {"metrics": {"enabled": False}, "updateStrategy": {"type": "OnDelete"}}
    objects = render(kubeletPlugin=off | with_gpus(healthcheckPort=-1))

    assert not re.search("Probe|containerPort|HTTP_ENDPOINT|HEALTHCHECK", json.dumps(objects))
    assert objects.one("DaemonSet")["spec"]["updateStrategy"] == {"type": "OnDelete"}


@pytest.mark.parametrize("mode", ["prebound", "never", "on-demand"])
def test_only_on_demand_gets_the_hosts_processes_sysfs_and_its_class(render, mode):
    objects = render(passthrough=mode)

    pod = objects.pod("DaemonSet")
    assert variables(objects)["PASSTHROUGH"] == mode
    assert [
        pod.get("hostPID", False),
        "/sys" in host_paths(pod).values(),
        any("on-demand" in item["metadata"]["name"] for item in objects.of("DeviceClass")),
    ] == [mode == "on-demand"] * 3


def test_the_classes_are_those_of_the_examples(render):
    examples = yaml.safe_load_all((REPOSITORY / "examples/device-classes.yaml").read_text())
    classes = render(passthrough="on-demand").of("DeviceClass")

    specs = {item["metadata"]["name"]: item["spec"] for item in classes}
    assert specs["gpu.nvidia.com"].pop("extendedResourceName") == "nvidia.com/gpu"
    assert specs == {item["metadata"]["name"]: item["spec"] for item in examples}


def test_the_resource_api_can_be_named(render):
    classes = render(resourceApiVersion="resource.k8s.io/v1beta1").of("DeviceClass")
    assert {item["apiVersion"] for item in classes} == {"resource.k8s.io/v1beta1"}
    assert "extendedResourceName" not in json.dumps(classes)


@pytest.mark.parametrize("gates", [{}, {"MPSSupport": False}])
def test_the_plugin_has_no_right_that_it_does_not_use(render, gates):
    assert {
        (role["metadata"].get("namespace"), *rule["resources"]): set(rule["verbs"])
        for role in render(featureGates=gates).of("Role", "ClusterRole")
        for rule in role["rules"]
    } == {
        (None, "nodes"): {"get", "list", "watch"},
        (None, "nodes/status"): {"patch"},
        (None, "resourceclaims"): {"get"},
        (None, "resourceslices"): {"list", "watch", "create", "update", "delete"},
        ("default", "events"): {"create"},
    } | ({} if gates else {("gpus", "deployments"): {"get", "create", "delete"}})


def test_case_34_on_openshift_only_the_plugin_is_privileged_and_no_user_is_named(render):
    objects = render("--api-versions=security.openshift.io/v1", webhook=CERT_MANAGER)

    scc = "system:openshift:scc:privileged"
    [binding] = (item for item in objects.of("RoleBinding") if item["roleRef"]["name"] == scc)
    assert binding["metadata"]["namespace"] == "gpus"
    assert binding["subjects"][0]["name"] == objects.pod("DaemonSet")["serviceAccountName"]
    assert "serviceAccountName" not in objects.pod("Deployment")
    security = objects.container("Deployment")["securityContext"]
    assert security["runAsNonRoot"]
    assert not security.keys() & {"privileged", "runAsUser", "runAsGroup"}
    assert scc not in json.dumps(render())


@pytest.mark.parametrize(
    ("issuer_type", "kind"),
    [("selfsigned", "Issuer"), ("issuer", "Issuer"), ("clusterissuer", "ClusterIssuer")],
)
def test_cert_manager_fills_the_pods_secret_and_the_ca_bundle(render, issuer_type, kind):
    issuer = {"issuerType": issuer_type, "issuerName": "mine", "dnsNames": ["more"]}
    objects = render(
        webhook={"enabled": True, "tls": {"mode": "cert-manager", "certManager": issuer}}
    )

    certificate, hook = objects.one("Certificate"), objects.one("ValidatingWebhookConfiguration")
    [name] = [item["metadata"]["name"] for item in objects.of("Issuer")] or ["mine"]
    assert (name == "mine") == (issuer_type != "selfsigned")
    assert certificate["spec"] | {"duration": None} == {
        "secretName": objects.pod("Deployment")["volumes"][0]["secret"]["secretName"],
        "dnsNames": [f"{objects.one('Service')['metadata']['name']}.gpus.svc", "more"],
        "issuerRef": {"kind": kind, "name": name},
        "duration": None,
    }
    source = hook["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
    assert source == f"gpus/{certificate['metadata']['name']}"
    assert "caBundle" not in hook["webhooks"][0]["clientConfig"]
    assert objects.of("Secret") == []


def test_a_secret_of_ones_own_is_used_as_it_is(render):
    tls = {"mode": "secret", "secret": {"name": "mine", "caBundle": "Q0E="}}
    objects = render(webhook={"enabled": True, "tls": tls})

    assert objects.pod("Deployment")["volumes"][0]["secret"]["secretName"] == "mine"
    [hook] = objects.one("ValidatingWebhookConfiguration")["webhooks"]
    assert hook["clientConfig"]["caBundle"] == "Q0E="
    assert objects.of("Secret", "Certificate") == []


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("image.repository=", "image.repository"),
        ("passthrough=ondemand", "passthrough"),
        ("nvidiaDriverRoot=run/nvidia", "nvidiaDriverRoot"),
        ("consumableShares=0", "consumableShares"),
        ("featureGates.DynamicMIG=yes", "DynamicMIG"),
        ("kubeletPlugin.nodeSelecter.a=b", "nodeSelecter"),
        ("deviceListStrategy=cdi", "deviceListStrategy"),
        ("nodeConfig.gpus[0].select=*,nodeConfig.gpus[0].mgi=dynamic", "mgi"),
        ("nodeGroups[0].name=a", "nodeSelector"),
        ("api=device-plugin,webhook.enabled=true", "webhook.enabled"),
        ("api=device-plugin,passthrough=on-demand", "on-demand needs DRA"),
        ("serviceAccount.create=false", "serviceAccount.name"),
        ("webhook.enabled=true,webhook.tls.mode=secret", "webhook.tls.secret.name"),
    ],
)
def test_a_bad_value_is_refused_by_name(render, settings, named):
    with pytest.raises(ValueError, match=named):
        render(f"--set={settings}")
