"""The pool of connections to the API server."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit
from urllib.request import getproxies

import urllib3

from plugin.kube.credentials import Credentials

POOL_SIZE = 16

# So that a watch notices a server that vanished. The timings are client-go's.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 9}


@dataclass(frozen=True)
class Connection:
    """All that a request needs, as one value, so that new credentials replace it in one step."""

    server: str
    authorization: Callable[[], str]
    pool: urllib3.HTTPConnectionPool | urllib3.PoolManager
    prefix: str
    """What goes before each path: the server's own path, or for a proxy its whole URL."""


def connect_directly(credentials: Credentials) -> Connection:
    manager = urllib3.PoolManager(
        maxsize=POOL_SIZE,
        socket_options=_socket_options(),
        cert_reqs="CERT_REQUIRED",
        ca_certs=credentials.ca_file,
        cert_file=credentials.certificate_file,
        key_file=credentials.key_file,
    )
    return to_one_server(manager, credentials.server, credentials.authorization)


def to_one_server(
    manager: urllib3.PoolManager, server: str, authorization: Callable[[], str]
) -> Connection:
    """Use the server's own pool, which spares each request two parses of its URL."""
    pool = manager.connection_from_url(server)
    return Connection(server, authorization, pool, urlsplit(server).path.rstrip("/"))


def proxy_may_apply(server: str) -> bool:
    """Whether the environment names a proxy, and NO_PROXY does not plainly exempt the server."""
    url, proxies = urlsplit(server), getproxies()
    if url.scheme not in proxies and "all" not in proxies:
        return False
    exemptions = proxies.get("no", "").lower().split(",")
    return not any(_exempts(entry.strip(), url.hostname or "") for entry in exemptions)


def _exempts(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    if not entry:
        return False
    domain = entry.lstrip(".")
    return entry == "*" or host == domain or host.endswith(f".{domain}")


def _socket_options() -> list[tuple[int, int, int]]:
    options = [
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),  # urllib3's default, which this list replaces.
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    ]
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            options.append((socket.IPPROTO_TCP, getattr(socket, name), value))
    return options
