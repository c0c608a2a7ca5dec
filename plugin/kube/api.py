"""JSON requests and watches, with the `kubernetes` client's credentials and connections.

The client's generated models are left out: they tie a program to one API version, drop fields that
they do not know, and cost more to build than the request takes.
"""

import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec
import urllib3

from plugin.kube.client import ConfigException, RESTClientObject, load_credentials
from plugin.model.errors import PluginError, Unavailable
from plugin.runtime.timing import Deadline

Json = dict[str, Any]

_REQUEST_SECONDS = 15.0
_CONNECT_SECONDS = 5.0
_CONNECTIONS = 16


class ApiError(PluginError):
    """The server refused, and would do so again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ApiUnavailable(ApiError, Unavailable):
    """The server is down, slow or overloaded."""


class Throttle:
    """A token bucket, and the pause that a server has asked for."""

    def __init__(self, qps: float = 0, burst: int = 1) -> None:
        self._interval = 1 / qps if qps > 0 else 0.0
        self._allowance = self._interval * (max(burst, 1) - 1)
        self._lock = threading.Lock()
        self._due = 0.0

    def wait(self, deadline: Deadline) -> None:
        with self._lock:
            now = time.monotonic()
            pause = self._due - self._allowance - now
            if pause >= deadline.remaining:
                raise ApiUnavailable("API requests are being throttled; try again")
            self._due = max(self._due, now) + self._interval
        if pause > 0:
            time.sleep(pause)

    def hold_off(self, seconds: float) -> None:
        with self._lock:
            self._due = max(self._due, time.monotonic() + seconds + self._allowance)


class Api:
    def __init__(self, kubeconfig: str, throttle: Throttle) -> None:
        """With no kubeconfig, use the pod's service account."""
        self._kubeconfig = kubeconfig
        self._throttle = throttle
        self._load_credentials()

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: dict[str, str] | None = None,
        deadline: Deadline | None = None,
    ) -> Json:
        """One attempt. Whether to make another is for the caller to say."""
        response = self._send(method, path, query, body, deadline or Deadline(_REQUEST_SECONDS))
        try:
            return msgspec.json.decode(response.data, type=dict)
        except msgspec.DecodeError as error:
            raise ApiUnavailable(f"{method} {path}: the answer is not JSON") from error

    def watch(self, path: str, query: dict[str, str], seconds: int) -> Iterator[Json]:
        """Events until the server ends the watch, which it does after `seconds`."""
        query = query | {"watch": "true", "timeoutSeconds": str(seconds)}
        response = self._send("GET", path, query, None, Deadline(_REQUEST_SECONDS), seconds + 30)
        unfinished = b""
        try:
            for chunk in response.stream():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                yield from map(msgspec.json.decode, filter(None, lines))
        except (urllib3.exceptions.HTTPError, OSError, msgspec.DecodeError) as error:
            raise ApiUnavailable(f"the watch on {path} broke: {_cause(error)}") from error
        finally:
            response.close()
            response.release_conn()

    def _load_credentials(self) -> None:
        try:
            settings = load_credentials(self._kubeconfig)
            settings.connection_pool_maxsize = _CONNECTIONS
            settings.keep_alive = True  # So that a watch notices a server that vanished.
            # Straight to the one server's pool, which spares each request two parses of its URL.
            host = settings.host if "://" in settings.host else f"https://{settings.host}"
            manager = RESTClientObject(settings).pool_manager
            connections = manager if settings.proxy else manager.connection_from_url(host)
        except Exception as error:  # Its loaders raise whatever their input leads to.
            source = self._kubeconfig or "the pod's service account"
            cause = " ".join(str(error).split()).rstrip(".")
            raise ApiError(f"no API credentials in {source}: {cause}; set --kubeconfig") from error
        self._prefix = (host if settings.proxy else urlsplit(host).path).rstrip("/")
        self._settings, self._connections = settings, connections

    def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None,
        body: Json | None,
        deadline: Deadline,
        stream_seconds: float = 0,
    ) -> urllib3.BaseHTTPResponse:
        self._throttle.wait(deadline)
        content = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"User-Agent": "gpu-dra", "Content-Type": f"application/{content}"}
        seconds = max(min(deadline.remaining, _REQUEST_SECONDS), 0.001)
        try:
            if token := self._settings.get_api_key_with_prefix("BearerToken"):
                headers["Authorization"] = token.strip()
            response: urllib3.BaseHTTPResponse = self._connections.urlopen(
                method,
                self._prefix + path + (f"?{urlencode(query)}" if query else ""),
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=urllib3.Timeout(
                    total=stream_seconds or seconds,
                    connect=min(seconds, _CONNECT_SECONDS),
                    read=None,
                ),
                retries=False,
                preload_content=not stream_seconds,
            )
            if response.status >= 300:
                raise self._refusal(f"{method} {path}", response)
        except (urllib3.exceptions.HTTPError, OSError, ConfigException) as error:
            message = f"cannot reach the API server at {self._settings.host}: {_cause(error)}"
            raise ApiUnavailable(message) from error
        return response

    def _refusal(self, request: str, response: urllib3.BaseHTTPResponse) -> ApiError:
        status = response.status
        try:
            detail = msgspec.json.decode(response.data)["message"]
        except (msgspec.DecodeError, KeyError, TypeError):
            detail = response.reason
        if status == 401:
            self._load_credentials()  # The token may have been rotated.
        if (pause := response.headers.get("Retry-After", "")).isdecimal():
            self._throttle.hold_off(min(int(pause), 10))
        passing = status in (401, 408, 429) or status >= 500
        message = f"the API server answered {status} to {request}: {detail}"
        return (ApiUnavailable if passing else ApiError)(message, status)


def _cause(error: BaseException) -> str:
    """The innermost error. urllib3's own wording has object addresses, and so never repeats."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
