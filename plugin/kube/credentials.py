"""Reads a pod's service account or a plain kubeconfig, without the `kubernetes` library.

Importing that library costs more time and memory than the rest of the API client together. So it
is kept for the kubeconfigs that need it; see `plugin.kube.client`.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from plugin.runtime.timing import Deadline

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_SECONDS = 60


class CredentialsError(Exception):
    """A credential cannot be read or renewed. `Api` turns this into an `ApiError`."""


@dataclass(frozen=True)
class Credentials:
    """A server, and what proves each side's identity. Each new connection reads the files."""

    server: str
    authorization: Callable[[], str]
    """Gives the header's current value, which is empty if there is no token."""
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None


class _TokenFile:
    """A token that the kubelet rotates, and that is therefore read again each minute."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read()

    def authorization(self) -> str:
        if self._fresh.expired:
            self._read()
        return f"Bearer {self._token}"

    def _read(self) -> None:
        token = self._path.read_text().strip()
        if not token:
            raise CredentialsError("Token file exists but empty")
        self._token = token
        self._fresh = Deadline(_TOKEN_SECONDS)


def read_service_account(folder: Path) -> Credentials:
    """Its errors are worded as the library's, which reads the same files behind a proxy."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if host is None or port is None:
        raise CredentialsError("Service host/port is not set")
    if not host or not port:
        raise CredentialsError("Service host/port is set but empty")
    if ":" in host:
        host = f"[{host}]"

    token_file, ca_file = folder / "token", folder / "ca.crt"
    if not token_file.is_file():
        raise CredentialsError("Service token file does not exist")
    token = _TokenFile(token_file)
    if not ca_file.is_file():
        raise CredentialsError("Service certification file does not exist")
    if not ca_file.read_bytes():
        raise CredentialsError("Cert file exists but empty")
    return Credentials(f"https://{host}:{port}", token.authorization, str(ca_file))


class _Section(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    """A part of a plain kubeconfig. Any key that it does not list makes the file not plain."""


class _Context(_Section):
    """Names the cluster and the user. Our paths spell out their namespace, so that is unused."""

    cluster: str
    user: str = ""
    namespace: str = ""


class _Cluster(_Section):
    """The server's address and its CA. msgspec decodes base64 into the fields of bytes."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""


class _User(_Section):
    """A static token, a client certificate, both or neither."""

    token: str = ""
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""


def read_plain_kubeconfig(kubeconfig: str) -> Credentials | None:
    """None if it needs the library. That includes a faulty one, so the library names the fault."""
    if os.pathsep in kubeconfig:
        return None
    try:
        return _read_kubeconfig(Path(os.path.expanduser(kubeconfig)).absolute())
    except (OSError, LookupError, TypeError, ValueError, msgspec.ValidationError, yaml.YAMLError):
        return None


def _read_kubeconfig(path: Path) -> Credentials:
    config = yaml.safe_load(path.read_text())
    context = msgspec.convert(_entry(config, "context", config["current-context"]), _Context)
    cluster = msgspec.convert(_entry(config, "cluster", context.cluster), _Cluster)
    user = _User()
    if context.user:
        user = msgspec.convert(_entry(config, "user", context.user), _User)
    if not cluster.server.startswith(("https://", "http://")):
        raise ValueError(f"{cluster.server} is not an HTTP URL")

    authorization = f"Bearer {user.token}".strip() if user.token else ""
    folder = path.parent
    return Credentials(
        cluster.server.rstrip("/"),
        lambda: authorization,
        _pem_file(folder, cluster.certificate_authority, cluster.certificate_authority_data),
        _pem_file(folder, user.client_certificate, user.client_certificate_data),
        _pem_file(folder, user.client_key, user.client_key_data),
    )


def _entry(config: Any, kind: str, name: str) -> object:
    for entry in config[f"{kind}s"]:
        if entry["name"] == name:
            return entry[kind]
    raise LookupError(f"no {kind} is named {name}")


def _pem_file(folder: Path, name: str, data: bytes) -> str | None:
    if data:
        return _memory_file(data)
    if not name:
        return None
    path = os.path.normpath(folder / name)
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    return path


@functools.cache
def _memory_file(data: bytes) -> str:
    """`ssl` loads a key only from a path. This one leaves nothing on disk, even after a kill."""
    descriptor = os.memfd_create("kubeconfig")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return f"/proc/self/fd/{descriptor}"
