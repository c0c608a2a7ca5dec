"""A small HTTP server for probes, metrics and admission reviews."""

import logging
import socket
import socketserver
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from plugin.runtime.threads import spawn

log = logging.getLogger(__name__)

MAX_BODY = 3 * 1024 * 1024  # The API server's own limit for a request.


class Reply(NamedTuple):
    """The status, body and content type of an HTTP response."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def text(status: int, *lines: str) -> Reply:
    return Reply(status, "".join(f"{line}\n" for line in lines).encode(errors="replace"))


Routes = Mapping[str, Callable[[bytes], Reply]]
"""Handlers by method and path, such as `GET /readyz`. Each is given the request's body."""


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. With no host, it listens on every IPv4 and IPv6 address."""
    if ":" in host or (not host and socket.has_dualstack_ipv6()):
        return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((host, port))


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves a table of routes, with a thread for each connection."""

    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        routes: Routes,
        wrap: Callable[[socket.socket], socket.socket] = lambda connection: connection,
    ) -> None:
        """`wrap` runs in each connection's own thread, so it may block on a TLS handshake."""
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket = listener
        self.routes = routes
        self._wrap = wrap

    def start(self) -> None:
        spawn("http", lambda: self.serve_forever(poll_interval=3600))

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_Handler.timeout)
        with suppress(OSError), self._wrap(request) as connection:
            _Handler(connection, client_address, self)


class _Handler(BaseHTTPRequestHandler):
    """Reads the requests of one connection, and answers each from the server's routes."""

    protocol_version = "HTTP/1.1"
    timeout = 120  # Longer than Go's clients keep an idle connection, so it is they who close it.
    wbufsize = -1  # Headers and body in one segment.
    server: HttpServer

    def do_GET(self) -> None:
        reply = self._reply()
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        if reply.status >= HTTPStatus.BAD_REQUEST:  # Its body may be unread.
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(reply.body)

    do_POST = do_GET

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def _reply(self) -> Reply:
        route = self.server.routes.get(f"{self.command} {self.path.partition('?')[0]}")
        length = self.headers.get("Content-Length", "0")
        if route is None:
            return text(HTTPStatus.NOT_FOUND, f"try {', '.join(self.server.routes)}")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            return text(HTTPStatus.LENGTH_REQUIRED, "send a Content-Length")
        if len(length) > 9 or int(length) > MAX_BODY:
            return text(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the body is over 3 MiB")
        return route(self.rfile.read(int(length)))

    def log_message(self, format: str, *args: object) -> None:
        log.debug(format, *args)
