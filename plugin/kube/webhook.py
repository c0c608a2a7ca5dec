"""The admission webhook, which rejects bad opaque configuration before a pod waits on it."""

import logging
import socket
import ssl
from pathlib import Path
from typing import Any

import msgspec

from plugin.host.driver import stamp
from plugin.model.errors import PluginError
from plugin.model.manifest import config_errors
from plugin.runtime.http import HttpServer, Reply, listen, text

log = logging.getLogger(__name__)

PATH = "/validate-resource-claim-parameters"


class _Request(msgspec.Struct, rename="camel"):
    """The fields of an AdmissionRequest that the webhook reads."""

    uid: str
    object: Any = None
    old_object: Any = None


class _Review(msgspec.Struct):
    """An AdmissionReview, as the API server sends it."""

    request: _Request


def review(body: bytes) -> Reply:
    try:
        request = msgspec.json.decode(body, type=_Review).request
        # A fault that is already stored must not block an update, such as a finalizer's removal.
        stored = set(config_errors(request.old_object))
        errors = [error for error in config_errors(request.object) if error not in stored]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return text(400, f"the body is not an AdmissionReview: {error}")
    except RecursionError:
        return text(400, "the body is nested too deeply")
    response: dict[str, object] = {"uid": request.uid, "allowed": not errors}
    if errors:
        response["status"] = {"code": 422, "reason": "Invalid", "message": "\n".join(errors)}
    answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return Reply(200, msgspec.json.encode(answer), "application/json")


class Certificate:
    """Serves TLS with the last valid certificate and key, and reloads them when they change."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = str(certificate), str(key)
        self._stamps = [stamp(file) for file in self._files]
        self._context = self._load()

    def wrap(self, connection: socket.socket) -> socket.socket:
        stamps = [stamp(file) for file in self._files]
        if stamps != self._stamps:
            try:
                self._context = self._load()
                log.info("read the renewed certificate %s", self._files[0])
            except PluginError as error:
                log.warning("%s", error)
            self._stamps = stamps
        return self._context.wrap_socket(connection, server_side=True)

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            raise PluginError(
                f"cannot use {' with '.join(self._files)}: {error.strerror}; give a certificate "
                "and its key, in PEM"
            ) from error
        return context


def serve_webhook(port: int, certificate: Certificate) -> None:
    routes = {f"POST {PATH}": review, "GET /readyz": lambda _body: text(200, "ready")}
    try:
        listener = listen("", port)
    except OSError as error:
        raise PluginError(f"cannot listen on port {port}: {error.strerror}; set --port") from error
    HttpServer(listener, routes, certificate.wrap).start()
    log.info("serving the webhook on port %d", listener.getsockname()[1])
