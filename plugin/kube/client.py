"""Connects through the `kubernetes` library: for proxies, and kubeconfigs that are not plain.

No other module imports the library. It is large, so import this one only when it is needed.
"""

from functools import partial
from pathlib import Path

from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.config import ConfigException, load_kube_config
from kubernetes.config.incluster_config import InClusterConfigLoader

from plugin.kube.connection import POOL_SIZE, Connection, to_one_server
from plugin.kube.credentials import SERVICE_ACCOUNT, CredentialsError


def load_credentials(kubeconfig: str, service_account: Path = SERVICE_ACCOUNT) -> Configuration:
    """With no kubeconfig, those of the pod's service account."""
    settings = Configuration()
    if kubeconfig:
        load_kube_config(kubeconfig, client_configuration=settings, persist_config=False)
    else:
        token_file, ca_file = service_account / "token", service_account / "ca.crt"
        InClusterConfigLoader(str(token_file), str(ca_file)).load_and_set(settings)
    return settings


def connect_with_library(kubeconfig: str, service_account: Path) -> Connection:
    settings = load_credentials(kubeconfig, service_account)
    settings.connection_pool_maxsize = POOL_SIZE
    settings.keep_alive = True
    server = settings.host if "://" in settings.host else f"https://{settings.host}"
    manager = RESTClientObject(settings).pool_manager
    authorization = partial(_authorization, settings)
    if settings.proxy:
        return Connection(server, authorization, manager, prefix=server.rstrip("/"))
    return to_one_server(manager, server, authorization)


def _authorization(settings: Configuration) -> str:
    """The library renews the token here if it has expired."""
    try:
        header: str = settings.get_api_key_with_prefix("BearerToken") or ""
    except ConfigException as error:
        raise CredentialsError(str(error)) from error
    return header.strip()
