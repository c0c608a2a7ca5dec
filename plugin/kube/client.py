"""The `kubernetes` client, without the cost of the parts that we seldom or never use.

Its package imports all of itself, and with that pydantic, requests and two OAuth libraries. They
are a third of the daemon's start and a quarter of its memory, and only a kubeconfig that refreshes
an OIDC token calls on them. So each is imported when it is first used.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

__all__ = ["ConfigException", "Configuration", "RESTClientObject", "load_credentials"]

# Each module, and the classes that the client takes from it by `from ... import`.
_POSTPONED = {
    "kubernetes.client.api_client": ["ApiClient"],
    "kubernetes.dynamic": [],
    "kubernetes.informer": [],
    "kubernetes.leaderelection": [],
    "kubernetes.stream": [],
    "kubernetes.watch": [],
    "oauthlib.oauth2": [],
    "requests_oauthlib": ["OAuth2Session"],
}


class _StandIn(ModuleType):
    """Makes way for the real module as soon as anything of that is needed."""

    def __init__(self, name: str, classes: Sequence[str]) -> None:
        super().__init__(name)
        vars(self).update({each: partial(self._construct, each) for each in classes})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # The import system asks for these.
            raise AttributeError(name)
        self.withdraw()
        return getattr(import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _construct(self, name: str, /, *args: object, **kwargs: object) -> Any:
        return self.__getattr__(name)(*args, **kwargs)


@contextmanager
def _postponing(modules: Mapping[str, Sequence[str]]) -> Iterator[None]:
    stand_ins = [_StandIn(name, classes) for name, classes in modules.items()]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            stand_in.withdraw()


with _postponing(_POSTPONED):
    from kubernetes.client import Configuration
    from kubernetes.client.rest import RESTClientObject
    from kubernetes.config import ConfigException, load_incluster_config, load_kube_config


def load_credentials(kubeconfig: str) -> Configuration:
    """With no kubeconfig, those of the pod's service account."""
    settings = Configuration()
    if kubeconfig:
        load_kube_config(kubeconfig, client_configuration=settings, persist_config=False)
    else:
        load_incluster_config(settings)
    return settings
