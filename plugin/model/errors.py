"""Failures that a person will read, in a pod event or a log."""

from typing import Self


class PluginError(Exception):
    """Names the object, the cause and the way out."""

    retry_share = 0.0
    """The share of a call's time that is worth spending on further attempts."""
    names_device = False
    """Whether the message begins with the device that it is about."""

    def about(self, device: object, separator: str = ": ") -> Self:
        """Put the device in front of the message, unless one is there already."""
        if not self.names_device:
            self.args = (f"{device}{separator}{self}",)
            self.names_device = True
        return self

    @property
    def patience(self) -> float:
        """The released name of `retry_share`."""
        return self.retry_share


class Busy(PluginError):
    """Something else has to happen first. It may be about to, so wait a little."""

    retry_share = 1 / 3


class Unavailable(PluginError):
    """A fault that is expected to pass by itself."""

    retry_share = 1.0
