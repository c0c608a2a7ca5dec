"""Failures of API calls. Catching them needs no HTTP library."""

from plugin.model.errors import PluginError, Unavailable


class ApiError(PluginError):
    """The server refused, and would do so again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ApiUnavailable(ApiError, Unavailable):
    """The server is down, slow or overloaded."""


class NoCredentials(ApiError):
    """The kubeconfig, or without one the pod's service account, cannot be used."""
