"""Names and selectors, across components, releases and versions."""

import re
import subprocess

import pytest

from tests.rigs.cluster.layout import REPOSITORY

# With cert-manager, helm spends no time on making keys.
WEBHOOK = {"enabled": True, "tls": {"mode": "cert-manager"}}
RELEASES = ["gpu-dra", "a", "a-gpu-dra", "a.b", "a-b", "123", "x" * 52 + "a", "x" * 52 + "b"]
GROUP = {"name": "g" * 30, "nodeSelector": {"a": "b"}, "gpus": []}
WORKLOADS = "DaemonSet", "Deployment"


@pytest.fixture(scope="module")
def releases(render):
    values = {"webhook": WEBHOOK, "deviceClasses": {"create": False}, "nodeGroups": [GROUP]}
    flag = "--api-versions=security.openshift.io/v1"
    places = [*((name, "gpus") for name in RELEASES), ("gpu-dra", "other")]
    return [render(flag, release=name, namespace=ns, **values) for name, ns in places]


def identity(item):
    return item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"]


def selectors(objects):
    return {identity(item): item["spec"]["selector"] for item in objects.of(*WORKLOADS, "Service")}


def test_names_are_valid_and_distinct_whatever_the_release_is_called(releases):
    names = [identity(item) for objects in releases for item in objects]

    assert len(set(names)) == len(names)
    for kind, namespace, name in names:
        label, _, suffix = name.partition(".")
        assert re.fullmatch("[a-z][a-z0-9-]{0,61}[a-z0-9]", label), f"{kind} {name}"
        assert bool(suffix) == (namespace in (None, "default"))


def test_case_33_each_selector_matches_its_own_pods_and_no_others(releases):
    workloads = [item for objects in releases for item in objects.of(*WORKLOADS)]
    for objects in releases:
        for (_, namespace, name), selector in selectors(objects).items():
            wanted = selector.get("matchLabels", selector).items()
            assert [name] == [
                item["metadata"]["name"]
                for item in workloads
                if item["metadata"]["namespace"] == namespace
                and item["spec"]["template"]["metadata"]["labels"].items() >= wanted
            ]


def test_case_33_selectors_outlast_a_new_version_and_new_labels(helm, render, releases, tmp_path):
    flags = "--version=99.0.0+1", "--app-version=99", f"--destination={tmp_path}"
    subprocess.run([helm, "package", REPOSITORY / "chart", *flags], check=True)
    labels = {"team": "ml", "app.kubernetes.io/component": "mine"}

    after = render(
        chart=next(tmp_path.iterdir()), webhook=WEBHOOK, kubeletPlugin={"podLabels": labels}
    )

    assert selectors(after).items() < selectors(releases[0]).items()
    spec = after.one("DaemonSet")["spec"]
    # Installed releases have exactly this one, and Kubernetes lets no upgrade change it.
    assert spec["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": "gpu-dra",
        "app.kubernetes.io/instance": "gpu-dra",
        "app.kubernetes.io/component": "kubelet-plugin",
    }
    wanted = {"team": "ml", **spec["selector"]["matchLabels"]}
    assert spec["template"]["metadata"]["labels"].items() >= wanted.items()


@pytest.mark.parametrize(
    ("values", "name"),
    [({"nameOverride": "gpus"}, "r-gpus"), ({"fullnameOverride": "gpus"}, "gpus")],
)
def test_names_can_be_overridden(render, values, name):
    objects = render(release="r", **values)
    assert objects.one("DaemonSet")["metadata"]["name"] == f"{name}-kubelet-plugin"


@pytest.mark.parametrize("create", [True, False])
def test_the_named_account_is_the_one_that_runs_is_bound_and_is_confined(render, create):
    objects = render(serviceAccount={"create": create, "name": "mine"})

    assert [item["metadata"]["name"] for item in objects.of("ServiceAccount")] == ["mine"] * create
    assert objects.pod("DaemonSet")["serviceAccountName"] == "mine"
    for binding in objects.of("RoleBinding", "ClusterRoleBinding"):
        assert [(s["namespace"], s["name"]) for s in binding["subjects"]] == [("gpus", "mine")]
    [match] = objects.one("ValidatingAdmissionPolicy")["spec"]["matchConditions"]
    assert "'system:serviceaccount:gpus:mine'" in match["expression"]
