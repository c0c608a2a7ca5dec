"""Credentials."""

import json

import pytest

from plugin.kube.api import Api, ApiError, Throttle


@pytest.mark.parametrize("server", ["https://127.0.0.1:64x3", "htps://127.0.0.1"])
def test_a_bad_server_address_names_the_kubeconfig(tmp_path, server):
    config = {
        "clusters": [{"name": "a", "cluster": {"server": server}}],
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "current-context": "a",
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    with pytest.raises(ApiError, match=f"in {path}: .*; set --kubeconfig"):
        Api(str(path), Throttle())
