"""JSON requests, patches and watches.

The `kubernetes` library's generated models are not used: they tie a program to one API version,
drop fields that they do not know, and cost more to build than the request takes.
"""

import threading
import time
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3

from plugin.kube.connection import Connection, connect_directly, proxy_may_apply
from plugin.kube.credentials import (
    SERVICE_ACCOUNT,
    Credentials,
    CredentialsError,
    read_plain_kubeconfig,
    read_service_account,
)
from plugin.kube.errors import ApiError, ApiUnavailable, NoCredentials
from plugin.runtime.timing import Deadline

__all__ = ["Api", "ApiError", "ApiUnavailable", "Json", "NoCredentials", "PatchType", "Throttle"]

Json = dict[str, Any]

_CLIENT_NAME = "gpu-dra"
_JSON = "application/json"
_REQUEST_SECONDS = 15.0
_CONNECT_SECONDS = 5.0


class PatchType(Enum):
    """How the server combines a patch with the stored object. The values are content types."""

    JSON = "application/json-patch+json"
    """A list of operations."""
    MERGE = "application/merge-patch+json"
    """Merges maps and replaces lists."""
    STRATEGIC_MERGE = "application/strategic-merge-patch+json"
    """Also merges lists by their keys. Custom resources do not support it."""
    APPLY = "application/apply-patch+yaml"
    """Server-side apply: every field that the field manager wants. Creates a missing object."""


class Throttle:
    """Limits the request rate with a token bucket, and pauses when the server asks."""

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
    """Sends authenticated, throttled requests to the API server, from any thread."""

    def __init__(
        self, kubeconfig: str, throttle: Throttle, *, service_account: Path = SERVICE_ACCOUNT
    ) -> None:
        """With no kubeconfig, use the pod's service account. Raises NoCredentials."""
        self._kubeconfig = kubeconfig
        self._service_account = service_account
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
        """One attempt. Whether to make another is for the caller to say.

        A PATCH is a strategic merge; `patch` sends the other kinds.
        """
        content_type = PatchType.STRATEGIC_MERGE.value if method == "PATCH" else _JSON
        response = self._send(method, path, query, body, content_type, deadline)
        return _decode(f"{method} {path}", response)

    def patch(
        self,
        path: str,
        body: Json | list[Json],
        kind: PatchType,
        *,
        field_manager: str = _CLIENT_NAME,
        force: bool = False,
        query: dict[str, str] | None = None,
        deadline: Deadline | None = None,
    ) -> Json:
        """One attempt, which returns the patched object.

        An apply that changes another manager's field fails with status 409, unless `force` takes
        the field over. The server refuses `force` with any other kind.
        """
        query = (query or {}) | {"fieldManager": field_manager}
        if force:
            query["force"] = "true"
        response = self._send("PATCH", path, query, body, kind.value, deadline)
        return _decode(f"PATCH {path}", response)

    def watch(self, path: str, query: dict[str, str], seconds: int) -> Iterator[Json]:
        """Events until the server ends the watch, which it does after `seconds`."""
        query = query | {"watch": "true", "timeoutSeconds": str(seconds)}
        response = self._send("GET", path, query, stream_seconds=seconds + 30)
        unfinished = b""
        try:
            for chunk in response.stream():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if line:
                        yield msgspec.json.decode(line)
        except (urllib3.exceptions.HTTPError, OSError, msgspec.DecodeError) as error:
            raise ApiUnavailable(f"the watch on {path} broke: {_cause(error)}") from error
        finally:
            response.close()
            response.release_conn()

    def _load_credentials(self) -> None:
        try:
            self._connection = _connect(self._kubeconfig, self._service_account)
        except Exception as error:  # The library's loaders raise whatever their input leads to.
            source = self._kubeconfig or "the pod's service account"
            cause = " ".join(str(error).split()).rstrip(".")
            message = f"no API credentials in {source}: {cause}; set --kubeconfig"
            raise NoCredentials(message) from error

    def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None,
        body: Json | list[Json] | None = None,
        content_type: str = _JSON,
        deadline: Deadline | None = None,
        stream_seconds: float = 0,
    ) -> urllib3.BaseHTTPResponse:
        deadline = deadline or Deadline(_REQUEST_SECONDS)
        self._throttle.wait(deadline)
        connection = self._connection
        url = connection.prefix + path
        if query:
            url += f"?{urlencode(query)}"
        headers = {"User-Agent": _CLIENT_NAME, "Content-Type": content_type}
        seconds = max(min(deadline.remaining, _REQUEST_SECONDS), 0.001)
        try:
            if authorization := connection.authorization():
                headers["Authorization"] = authorization
            response = connection.pool.urlopen(
                method,
                url,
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
        except (urllib3.exceptions.HTTPError, OSError, CredentialsError) as error:
            message = f"cannot reach the API server at {connection.server}: {_cause(error)}"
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
        pause = response.headers.get("Retry-After", "")
        if pause.isdecimal():
            self._throttle.hold_off(min(int(pause), 10))
        message = f"the API server answered {status} to {request}: {detail}"
        if status in (401, 408, 429) or status >= 500:
            return ApiUnavailable(message, status)
        return ApiError(message, status)


def _connect(kubeconfig: str, service_account: Path) -> Connection:
    credentials: Credentials | None
    if kubeconfig:
        credentials = read_plain_kubeconfig(kubeconfig)
    else:
        credentials = read_service_account(service_account)
    if credentials and not proxy_may_apply(credentials.server):
        return connect_directly(credentials)

    from plugin.kube.client import connect_with_library  # Slow to import, and seldom needed.

    return connect_with_library(kubeconfig, service_account)


def _decode(request: str, response: urllib3.BaseHTTPResponse) -> Json:
    try:
        return msgspec.json.decode(response.data, type=dict)
    except msgspec.DecodeError as error:
        raise ApiUnavailable(f"{request}: the answer is not JSON") from error


def _cause(error: BaseException) -> str:
    """The innermost error. urllib3's own wording has object addresses, and so never repeats."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
