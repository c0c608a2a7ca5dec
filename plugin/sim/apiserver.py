"""An API server on loopback that knows just enough of Kubernetes, and misbehaves on request."""

import json
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from plugin.sim.objects import Json, Objects, Refusal

_PATH = re.compile(
    r"/(?:api/v1|apis/apps/v1|apis/resource\.k8s\.io/(?P<version>\w+))(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<plural>\w+)(?:/(?P<name>[^/]+))?(?:/status)?"
)


class ApiServer:
    """Answers requests from its `objects`, and lists them all in `requests`."""

    def __init__(self, version: str = "v1") -> None:
        self.version = version
        self.minor = 34
        self.drops: set[str] = set()
        """The fields of a slice whose gates are off, such as `taints`."""
        self.denied: set[str] = set()
        """What an access review denies, such as `create events`. `intercept` can enforce it."""
        self.token = "first-token"
        self.objects = Objects()
        self.requests: list[tuple[str, str]] = []
        self.intercept: Callable[[str, str], object] = lambda _method, _path: None
        """Sees each request first. It may block, or raise Refusal."""
        self.connections: set[socket.socket] = set()
        self._port = 0
        self.start()

    def start(self) -> None:
        self._server = _Server(self, self._port)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.objects.compact()

    def write_kubeconfig(self, path: Path) -> None:
        config = {
            "clusters": [{"name": "sim", "cluster": {"server": f"http://127.0.0.1:{self._port}"}}],
            "users": [{"name": "sim", "user": {"token": self.token}}],
            "contexts": [{"name": "sim", "context": {"cluster": "sim", "user": "sim"}}],
            "current-context": "sim",
        }
        path.write_text(json.dumps(config))

    def answer(self, method: str, url: str, token: str, body: Json) -> Json | Iterator[Json]:
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        method = "WATCH" if query.get("watch") else method
        self.requests.append((method, path))
        self.intercept(method, path)
        if token != self.token:
            raise Refusal(401, "Unauthorized")
        if path.endswith("/selfsubjectaccessreviews"):
            asked = body["spec"]["resourceAttributes"]
            return {
                "status": {"allowed": f"{asked['verb']} {asked['resource']}" not in self.denied}
            }
        if path == "/version":
            return {"major": "1", "minor": str(self.minor)}
        if path == "/apis/resource.k8s.io":
            return {"versions": [{"version": self.version}]}
        route = _PATH.fullmatch(path)
        if not route or route["version"] not in (None, self.version):
            raise Refusal(404, "the server could not find the requested resource")
        collection = "/".join(filter(None, (route["plural"], route["namespace"])))
        if collection == "resourceslices" and body:
            self._admit_slice(body["spec"])
        if "dryRun" in query:
            return body
        return self._act(method, collection, route["name"], query, body)

    def _act(
        self, method: str, collection: str, name: str | None, query: dict[str, str], body: Json
    ) -> Json | Iterator[Json]:
        selector = query.get("fieldSelector", "")
        match method, name:
            case "WATCH", None:
                return self.objects.watch(collection, selector, int(query["resourceVersion"]))
            case "GET", None:
                return self.objects.listing(collection, selector)
            case "POST", None:
                return self.objects.create(collection, body)
            case "GET", str():
                return self.objects.get(collection, name)
            case "PUT", str():
                return self.objects.update(collection, body)
            case "PATCH", str():
                return self.objects.change(collection, name, lambda n: _merge_conditions(n, body))
            case "DELETE", str():
                return self.objects.delete(collection, name)
        raise Refusal(405, "method not allowed")

    def _admit_slice(self, spec: Json) -> None:
        devices = spec.get("devices", [])
        bodies = [device.get("basic", device) for device in devices]
        for part in (spec, *bodies, *(c for b in bodies for c in b.get("capacity", {}).values())):
            for field in self.drops:
                part.pop(field, None)
        advanced = self.minor >= 35 and any(
            {"taints", "consumesCounters"} & b.keys() for b in bodies
        )
        if len(devices) > (most := 64 if advanced else 128):
            raise Refusal(422, f"spec.devices: must have at most {most} items")
        counter_sets = spec.get("sharedCounters", [])
        if self.minor >= 35 and (len(counter_sets) > 8 or (counter_sets and devices)):
            raise Refusal(422, "spec.sharedCounters: at most 8, and not beside devices")
        if self.minor < 35 and sum(len(entry["counters"]) for entry in counter_sets) > 32:
            raise Refusal(422, "spec.sharedCounters: at most 32 counters in all")
        if any(("basic" in device) != (self.version == "v1beta1") for device in devices):
            raise Refusal(422, f"spec.devices: not in the shape of {self.version}")


def _merge_conditions(item: Json, patch: Json) -> None:
    conditions = {c["type"]: c for c in item.setdefault("status", {}).get("conditions", [])}
    for condition in patch["status"]["conditions"]:
        conditions.setdefault(condition["type"], {}).update(condition)
    item["status"]["conditions"] = list(conditions.values())


class _Server(ThreadingHTTPServer):
    """The listening socket."""

    request_queue_size = 128

    def __init__(self, api: ApiServer, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.api = api


class _Handler(BaseHTTPRequestHandler):
    """One connection. It sends every answer in chunks, so that a watch can stream."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.api.connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.api.connections.discard(self.connection)

    def do_GET(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if len(data := self.rfile.read(length)) < length:
            return  # The client was killed.
        body = json.loads(data or "{}")
        token = self.headers.get("Authorization", "").partition(" ")[2]
        try:
            code, answer = 200, self.server.api.answer(self.command, self.path, token, body)
        except Refusal as refusal:
            code, answer = refusal.code, refusal.status
        self.send_response(code)
        self.send_header("Transfer-Encoding", "chunked")
        if code == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        for part in [answer] if isinstance(answer, dict) else answer:
            line = json.dumps(part).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass
