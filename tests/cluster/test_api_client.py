"""Our API client and informer against the real API server. They need no kubelet."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from plugin.kube import labels
from plugin.kube.api import Api, PatchType, Throttle
from plugin.kube.credentials import read_plain_kubeconfig
from plugin.kube.errors import ApiError
from plugin.kube.informer import Informer
from tests.cluster.kube import temporary_namespace
from tests.support.waiting import wait_for


@pytest.fixture
def api():
    return Api(os.environ["KUBECONFIG"], Throttle())


def config_maps(kube):
    return f"/api/v1/namespaces/{kube.namespace}/configmaps"


def create(api, kube, name, labels=None):
    return api.request("POST", config_maps(kube), {"metadata": {"name": name, "labels": labels}})


def relabel(api, path, labels):
    return api.patch(path, {"metadata": {"labels": labels}}, PatchType.MERGE)


def refusal(call, *args, **kwargs):
    with pytest.raises(ApiError) as raised:
        call(*args, **kwargs)
    return raised.value.status


def test_a_json_patch_applies_only_while_its_test_holds(api, kube):
    create(api, kube, "a", {"state": "old"})
    path = f"{config_maps(kube)}/a"
    operations = [
        {"op": "test", "path": "/metadata/labels/state", "value": "old"},
        {"op": "replace", "path": "/metadata/labels/state", "value": "new"},
    ]
    assert api.patch(path, operations, PatchType.JSON)["metadata"]["labels"] == {"state": "new"}
    assert refusal(api.patch, path, operations, PatchType.JSON) == 422


def test_a_strategic_merge_joins_lists_and_a_merge_replaces_them(api, kube):
    def secrets(name):
        return {"secrets": [{"name": name}]}

    def names(account):
        return {secret["name"] for secret in account["secrets"]}

    path = f"/api/v1/namespaces/{kube.namespace}/serviceaccounts/default"
    api.patch(path, secrets("a"), PatchType.MERGE)
    assert names(api.patch(path, secrets("b"), PatchType.STRATEGIC_MERGE)) == {"a", "b"}
    assert names(api.request("PATCH", path, secrets("c"))) == {"a", "b", "c"}
    assert names(api.patch(path, secrets("d"), PatchType.MERGE, query={"dryRun": "All"})) == {"d"}
    assert names(api.request("GET", path)) == {"a", "b", "c"}


def test_an_apply_creates_prunes_and_takes_anothers_field_only_by_force(api, kube):
    path = f"{config_maps(kube)}/a"

    def apply(data, **options):
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data}
        return api.patch(path, body, PatchType.APPLY, **options)

    created = apply({"x": "1", "y": "1"})
    assert [entry["manager"] for entry in created["metadata"]["managedFields"]] == ["gpu-dra"]
    assert apply({"x": "1"})["data"] == {"x": "1"}
    assert refusal(apply, {"x": "2"}, field_manager="other") == 409
    assert apply({"x": "2"}, field_manager="other", force=True)["data"] == {"x": "2"}
    assert refusal(api.patch, path, {}, PatchType.MERGE, force=True) == 422


@pytest.fixture
def start_informer(api):
    """Gives an informer, and a function that waits until it has announced exactly some keys."""
    finished = threading.Event()

    def start(path, **selectors):
        announced = [None]

        def current_path():
            if finished.is_set():  # An informer has no stop; later tests restart the server.
                threading.Event().wait()
            return path

        def on_change():
            with suppress(ApiError):
                announced.append(informer.items())

        def expect(*keys):
            def has_them():
                return announced[-1] is not None and announced[-1].keys() == set(keys)

            wait_for(has_them, f"the informer to hold {keys}")

        informer = Informer(api, current_path, on_change, **selectors)
        informer.start("test-watch")
        return informer, expect

    yield start
    finished.set()


def test_an_informer_follows_a_label_across_namespaces(api, kube, start_informer):
    ours, selector = {"test": kube.namespace}, f"test={kube.namespace}"
    with temporary_namespace() as other:
        first, second = f"{kube.namespace}/same", f"{other.namespace}/same"
        create(api, kube, "same", ours)
        create(api, kube, "unlabelled")
        informer, expect = start_informer("/api/v1/configmaps", label_selector=selector)
        expect(first)
        create(api, other, "same", ours)
        expect(first, second)
        relabel(api, f"{config_maps(kube)}/same", {"test": None})
        expect(second)

        # No event will ever come for this write, so the informer must judge the labels itself.
        informer.note(relabel(api, f"{config_maps(kube)}/same", {"test": "another"}))
        assert informer.items().keys() == {second}

        relabel(api, f"{config_maps(kube)}/same", ours)
        expect(first, second)
        api.request("DELETE", f"{config_maps(other)}/same")
        expect(first)


def test_an_informer_applies_both_selectors_to_cluster_scoped_objects(api, kube, start_informer):
    selectors = {"field_selector": f"metadata.name={kube.namespace}", "label_selector": "!skip"}
    _, expect = start_informer("/api/v1/namespaces", **selectors)
    expect(kube.namespace)
    relabel(api, f"/api/v1/namespaces/{kube.namespace}", {"skip": "yes"})
    expect()


def test_label_selectors_match_as_on_the_server(api, kube):
    samples = [{}, {"a": ""}, {"a": "1"}, {"a": "7", "x.io/main": "in"}, {"a": "b", "in": "1"}]
    for index, sample in enumerate(samples):
        create(api, kube, f"sample-{index}", sample)
    everything = api.request("GET", config_maps(kube))["items"]
    selectors = (
        "; a; !a; ! a; a=; a!=; a=1; a == 1; a!=1; a>1; a<7; a in (1, b); a in(7); a in (); in;"
        "a notin (1,7); x.io/main; x.io/main=in; a in (1,7),!x.io/main; a, a notin (b,), a!=7"
    )
    for selector in selectors.split(";"):
        listed = api.request("GET", config_maps(kube), query={"labelSelector": selector})["items"]
        matched = [
            item
            for item in everything
            if labels.matches(selector, item["metadata"].get("labels", {}))
        ]
        assert matched == listed, selector


def test_a_service_accounts_token_is_accepted(kube, tmp_path, monkeypatch):
    admin = read_plain_kubeconfig(os.environ["KUBECONFIG"])
    (tmp_path / "token").write_text(kube.kubectl("create", "token", "default"))
    (tmp_path / "ca.crt").write_bytes(Path(admin.ca_file).read_bytes())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", urlsplit(admin.server).hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(admin.server).port))
    api = Api("", Throttle(), service_account=tmp_path)
    review = api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    expected = f"system:serviceaccount:{kube.namespace}:default"
    assert review["status"]["userInfo"]["username"] == expected
