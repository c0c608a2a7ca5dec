"""Credentials."""

import base64
import json
import subprocess
import sys

import pytest

from plugin.kube.api import Api, ApiError, Throttle
from plugin.runtime.http import HttpServer, Reply, listen
from plugin.sim.apiserver import ApiServer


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


@pytest.fixture
def server():
    yield (server := ApiServer())
    server.stop()


def imported_by_a_request(kubeconfig):
    """In a process of its own, since this one may have imported anything."""
    program = (
        "import sys; from plugin.kube.api import Api, Throttle;"
        "Api(sys.argv[1], Throttle()).request('GET', '/version'); print(*sys.modules)"
    )
    argv, environment = (
        [sys.executable, "-c", program, kubeconfig],
        {"OAUTHLIB_INSECURE_TRANSPORT": "1"},
    )
    return set(subprocess.check_output(argv, env=environment, text=True).split())


def test_a_plain_token_costs_none_of_the_clients_large_dependencies(tmp_path, server):
    server.write_kubeconfig(path := tmp_path / "kubeconfig")
    assert not imported_by_a_request(path) & {"kubernetes", "pydantic", "requests", "websocket"}


def test_an_expired_oidc_token_is_still_refreshed(tmp_path, server):
    def jwt(expiry):
        claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode())
        return f"e30.{claims.decode().rstrip('=')}.x"

    def answer(**fields):
        return lambda _body: Reply(200, json.dumps(fields).encode(), "application/json")

    server.token, listener = jwt(4_000_000_000), listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    routes = {
        "GET /.well-known/openid-configuration": answer(token_endpoint=f"{url}/token"),
        "POST /token": answer(access_token="a", id_token=server.token, refresh_token="next"),
    }
    HttpServer(listener, routes).start()
    provider = {"idp-issuer-url": url, "id-token": jwt(1), "refresh-token": "first"}
    provider |= {"client-id": "gpu-dra", "client-secret": "secret"}
    server.write_kubeconfig(path := tmp_path / "kubeconfig")
    config = json.loads(path.read_text())
    config["users"][0]["user"] = {"auth-provider": {"name": "oidc", "config": provider}}
    path.write_text(json.dumps(config))

    assert "requests_oauthlib" in imported_by_a_request(path)
    assert server.requests == [("GET", "/version")]
