"""Service accounts, kubeconfigs and proxies, over real TLS on loopback."""

import base64
import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import yaml

from plugin.kube.api import Api, Throttle
from plugin.kube.connection import proxy_may_apply
from plugin.kube.credentials import read_plain_kubeconfig
from plugin.kube.errors import ApiUnavailable, NoCredentials
from plugin.runtime import timing
from tests.support.tiers import require


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("KUBERNETES_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    require(shutil.which("openssl"), "needs openssl")
    folder = tmp_path_factory.mktemp("pki")
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    authority = "-addext keyUsage=critical,keyCertSign"
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": authority,
        "other-ca": authority,
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1,IP:::1",
        "client": signed,
    }.items():
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class Handler(BaseHTTPRequestHandler):
    """Tells a client who it is. As a proxy, it tunnels to the test's API server."""

    def do_GET(self):
        token = self.headers.get("Authorization", "").partition(" ")[2]
        certificate = self.connection.getpeercert()
        name = certificate["subject"][0][0][1] if certificate else ""
        body = json.dumps({"token": token, "certificate": name, "path": self.path}).encode()
        self.send_response(401 if token in self.server.revoked else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        with socket.create_connection(self.server.upstream) as upstream, suppress(OSError):
            self.send_response(200)
            self.end_headers()
            other_end = {self.connection: upstream, upstream: self.connection}
            while True:
                source = select.select(list(other_end), [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                other_end[source].sendall(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, host, pki=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Handler)
        self.revoked, self.tunnels = set(), []
        if pki:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.crt")
            context.load_cert_chain(pki / "server.crt", pki / "server.key")
            context.verify_mode = ssl.CERT_OPTIONAL
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(pki):
    with Server("127.0.0.1", pki) as server:
        yield server


@pytest.fixture
def proxy(server, monkeypatch):
    with Server("127.0.0.1") as proxy:
        proxy.upstream = server.server_address
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy


@pytest.fixture
def account(tmp_path, pki, server, monkeypatch):
    """The folder and the variables that a pod is given."""
    (folder := tmp_path / "serviceaccount").mkdir()
    (folder / "token").write_text("first\n")
    shutil.copy(pki / "ca.crt", folder)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
    return folder


@pytest.fixture
def kubeconfig(tmp_path, pki, server):
    """Writes one, beside copies of the certificates."""
    shutil.copytree(pki, tmp_path / "pki")

    def write(user, cluster=None, prefix=""):
        address = {"server": f"https://127.0.0.1:{server.server_port}{prefix}"}
        cluster = address | {"certificate-authority": "pki/ca.crt"} | (cluster or {})
        config = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "b", "user": {"token": "unused"}}, {"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": "n"}}],
            "current-context": "a",
        }
        (path := tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        return str(path)

    return write


def in_pod(account):
    return Api("", Throttle(), service_account=account)


def whoami(api):
    return api.request("GET", "/whoami")


PROGRAM = """
import json, pathlib, sys, types
from plugin.kube.api import Api, Throttle

api = Api(sys.argv[1], Throttle(), service_account=pathlib.Path(sys.argv[2]))
answer = api.request("GET", "/whoami")
answer["library"] = "kubernetes" in sys.modules

import plugin.kube.client, kubernetes
assert isinstance(kubernetes.client.ApiClient, type)
assert isinstance(kubernetes.config.kube_config.OAuth2Session, type)
for name in ("dynamic", "informer", "leaderelection", "stream", "watch"):
    assert type(getattr(kubernetes, name)) is types.ModuleType, name
print(json.dumps(answer))
"""


def in_new_process(kubeconfig="", account="unused"):
    """Who it was to the server, and whether it used the library. Fails if that is not intact."""
    argv = [sys.executable, "-c", PROGRAM, kubeconfig, account]
    answer = json.loads(subprocess.check_output(argv))
    return answer["token"], answer["certificate"], answer["library"]


def test_a_pod_does_not_import_the_library(account):
    assert in_new_process(account=account) == ("first", "", False)


def test_a_pod_reaches_a_server_on_ipv6(account, pki, monkeypatch):
    try:
        server = Server("::1", pki)
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with server:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        assert whoami(in_pod(account))["token"] == "first"


def test_a_server_of_another_ca_is_refused_until_the_ca_file_has_it(account, pki):
    shutil.copy(pki / "other-ca.crt", account / "ca.crt")
    api = in_pod(account)
    with pytest.raises(ApiUnavailable, match=r"cannot reach .*certificate verify failed"):
        whoami(api)
    shutil.copy(pki / "ca.crt", account / "ca.crt")
    assert whoami(api)["token"] == "first"


def test_a_rotated_token_is_read_after_a_minute(account, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: now))
    api = in_pod(account)
    (account / "token").write_text("second")
    now += 59
    assert whoami(api)["token"] == "first"
    now += 2
    assert whoami(api)["token"] == "second"

    (account / "token").write_text("")
    now += 61
    with pytest.raises(ApiUnavailable, match="empty"):
        whoami(api)
    (account / "token").write_text("third")
    assert whoami(api)["token"] == "third"


def test_a_rotated_token_is_read_after_a_401(account, server):
    api = in_pod(account)
    (account / "token").write_text("second")
    server.revoked.add("first")
    with pytest.raises(ApiUnavailable) as raised:
        whoami(api)
    assert raised.value.status == 401
    assert whoami(api)["token"] == "second"


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("KUBERNETES_SERVICE_HOST", "missing", "host/port is not set"),
        ("KUBERNETES_SERVICE_PORT", "empty", "host/port is set but empty"),
        ("token", "missing", "token file does not exist"),
        ("token", "empty", "Token file exists but empty"),
        ("ca.crt", "missing", "certification file does not exist"),
        ("ca.crt", "empty", "Cert file exists but empty"),
    ],
)
def test_an_incomplete_service_account_is_named(account, monkeypatch, name, fault, cause):
    match name in os.environ, fault:
        case True, "missing":
            monkeypatch.delenv(name)
        case True, "empty":
            monkeypatch.setenv(name, "")
        case False, "missing":
            (account / name).unlink()
        case False, "empty":
            (account / name).write_text("")
    with pytest.raises(NoCredentials, match=f"service account: .*{cause}; set --kubeconfig"):
        in_pod(account)


def test_client_certificate_files_are_found_beside_the_kubeconfig(kubeconfig):
    path = kubeconfig({"client-certificate": "pki/client.crt", "client-key": "pki/client.key"})
    assert in_new_process(path) == ("", "client", False)


def test_inline_certificates_win_over_files_and_a_reload_opens_no_more(kubeconfig, pki):
    def data(name):
        return base64.b64encode((pki / name).read_bytes()).decode()

    user = {"client-certificate-data": data("client.crt"), "client-key-data": data("client.key")}
    cluster = {"certificate-authority": "missing", "certificate-authority-data": data("ca.crt")}
    path = kubeconfig(user, cluster)
    assert in_new_process(path) == ("", "client", False)
    assert read_plain_kubeconfig(path).key_file == read_plain_kubeconfig(path).key_file


def test_a_credential_plugin_is_run_by_the_library(kubeconfig):
    version = "client.authentication.k8s.io/v1"
    output = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "made"}}
    plugin = {"apiVersion": version, "command": "echo", "args": [json.dumps(output)]}
    assert in_new_process(kubeconfig({"exec": plugin})) == ("made", "", True)


def test_a_key_that_is_not_plain_takes_effect(kubeconfig):
    path = kubeconfig({"token": "static"}, {"tls-server-name": "another"})
    with pytest.raises(ApiUnavailable, match="not valid for 'another'"):
        whoami(Api(path, Throttle()))


def test_several_kubeconfigs_are_merged(kubeconfig, tmp_path):
    (first := tmp_path / "first").write_text("users: [{name: a, user: {token: earlier}}]")
    paths = f"{first}:{kubeconfig({'token': 'later'})}"
    assert whoami(Api(paths, Throttle()))["token"] == "earlier"


@pytest.mark.parametrize("text", ["", "[", "[]", "current-context: a", "\udcff"])
def test_a_faulty_kubeconfig_is_named(tmp_path, text):
    (path := tmp_path / "kubeconfig").write_text(text, errors="surrogateescape")
    with pytest.raises(NoCredentials, match=f"in {path}: .+; set --kubeconfig"):
        Api(str(path), Throttle())


def test_a_missing_certificate_file_is_named(kubeconfig):
    with pytest.raises(NoCredentials, match=r"does not exist: .*/lost\.crt"):
        Api(kubeconfig({"client-certificate": "lost.crt"}), Throttle())


@pytest.mark.parametrize("cluster", [{}, {"insecure-skip-tls-verify": False}])
def test_both_readers_keep_the_servers_path_and_set_up_the_same_pool(kubeconfig, cluster):
    api = Api(kubeconfig({"token": "static"}, cluster, prefix="/clusters/a/"), Throttle())
    assert whoami(api) == {"token": "static", "certificate": "", "path": "/clusters/a/whoami"}
    pool = api._connection.pool
    assert pool.pool.maxsize == 16
    assert set(pool.conn_kw["socket_options"]) == {
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15),
        (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 9),
    }


def test_a_proxy_in_the_environment_is_used(account, kubeconfig, server, proxy):
    assert whoami(in_pod(account))["token"] == "first"
    assert whoami(Api(kubeconfig({"token": "static"}), Throttle()))["token"] == "static"
    assert proxy.tunnels == [f"127.0.0.1:{server.server_port}"] * 2


def test_a_pod_that_is_exempt_from_the_proxy_does_not_import_the_library(
    account, proxy, monkeypatch
):
    monkeypatch.setenv("NO_PROXY", ".svc, 127.0.0.0/8")
    assert in_new_process(account=account) == ("first", "", False)
    assert not proxy.tunnels


def test_an_exemption_with_a_port_is_honoured(account, server, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", f"127.0.0.1:{server.server_port}")
    assert whoami(in_pod(account))["token"] == "first"
    assert not proxy.tunnels


@pytest.mark.parametrize(
    ("variable", "no_proxy", "host", "applies"),
    [
        ("HTTP_PROXY", "", "api.test", False),
        ("https_proxy", "", "api.test", True),
        ("ALL_PROXY", "", "api.test", True),
        ("HTTPS_PROXY", "*", "api.test", False),
        ("HTTPS_PROXY", "a,.TEST", "api.test", False),
        ("HTTPS_PROXY", "pi.test,", "api.test", True),
        ("HTTPS_PROXY", "127.1.0.0/16", "127.0.0.1", True),
        ("HTTPS_PROXY", "127.0.0.0/8,::1", "[::1]", False),
    ],
)
def test_when_a_proxy_applies(monkeypatch, variable, no_proxy, host, applies):
    monkeypatch.setenv(variable, "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_may_apply(f"https://{host}:443") == applies


def test_the_errors_import_no_http_library():
    program = "import sys, plugin.kube.errors; print(*sys.modules)"
    assert "urllib3" not in subprocess.check_output([sys.executable, "-c", program], text=True)
