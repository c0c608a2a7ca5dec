"""A plain client of the API server."""

import base64
import http.client
import json
import ssl
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from tests.rigs.bench.common import TIMEOUT_S, BenchError, Json, require


class Api:
    """JSON over one kept-alive HTTPS connection; token or client-certificate auth."""

    def __init__(self, kubeconfig: Path) -> None:
        config = yaml.safe_load(kubeconfig.read_text())

        def entry(kind: str, name: str) -> Json:
            return next(dict(e[kind]) for e in config[f"{kind}s"] if e["name"] == name)

        def pem(section: Json, key: str) -> str:
            if f"{key}-data" in section:
                return base64.b64decode(section[f"{key}-data"]).decode()
            return (kubeconfig.parent / str(section[key])).read_text() if key in section else ""

        context = entry("context", config["current-context"])
        cluster, user = entry("cluster", context["cluster"]), entry("user", context["user"])
        self._tls = ssl.create_default_context(cadata=pem(cluster, "certificate-authority") or None)
        if cluster.get("insecure-skip-tls-verify"):
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE
        if certificate := pem(user, "client-certificate"):
            with tempfile.NamedTemporaryFile("w") as chain:
                chain.write(f"{certificate}\n{pem(user, 'client-key')}")
                chain.flush()
                self._tls.load_cert_chain(chain.name)
        self._headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if "token" in user:
            self._headers["Authorization"] = f"Bearer {user['token']}"
        self._address = str(urlsplit(cluster["server"]).netloc)
        self._connection = self._connect()

    def _connect(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self._address, context=self._tls, timeout=TIMEOUT_S)

    def request(
        self, method: str, path: str, body: Json | None = None, allow: Sequence[int] = ()
    ) -> Json:
        """Returns the reply, or {} if its HTTP status is one of `allow`."""
        payload = None if body is None else json.dumps(body).encode()
        try:
            self._connection.request(method, path, payload, self._headers)
            response = self._connection.getresponse()
        except (ConnectionError, ssl.SSLEOFError):  # The server drops idle connections.
            self._connection = self._connect()
            self._connection.request(method, path, payload, self._headers)
            response = self._connection.getresponse()
        data = response.read()
        if response.status in allow:
            return {}
        if response.status >= 300:
            raise BenchError(f"{method} {path}: HTTP {response.status}: {data.decode()}")
        return dict(json.loads(data))

    def watch(self, path: str) -> Iterator[Json]:
        """Opens the watch at once, so that nothing after this call is missed."""
        version = self.request("GET", path)["metadata"]["resourceVersion"]
        url = f"{path}&watch=true&resourceVersion={version}"
        connection = self._connect()
        connection.request("GET", url, headers=self._headers)
        response = connection.getresponse()
        require(response.status == 200, f"watch {path}: HTTP {response.status}")

        def events() -> Iterator[Json]:
            with response:
                yield from map(json.loads, response)

        return events()
