"""Failures that a person will read, in a pod event or a log."""


class PluginError(Exception):
    """Names the object, the cause and the way out."""

    patience = 0.0
    """The share of a call's time that is worth spending on further attempts."""


class Busy(PluginError):
    """Something else has to happen first. It may be about to, so wait a little."""

    patience = 1 / 3


class Unavailable(PluginError):
    """A fault that is expected to pass by itself."""

    patience = 1.0
