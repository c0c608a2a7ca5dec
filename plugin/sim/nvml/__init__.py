"""Simulates libnvidia-ml at the level of its C interface, on top of the simulated hardware."""

import ctypes

from plugin.host.nvml import isolation
from plugin.sim import namespace
from plugin.sim.nvml import device, health, mig
from plugin.sim.nvml.abi import FUNCTIONS, Library, dispatch

__all__ = ["FUNCTIONS", "Library", "device", "dispatch", "health", "install", "mig"]


def install() -> None:
    """In the workers' parent, stand in for the library and for the kernel's mount namespaces."""
    vars(ctypes)["CDLL"] = Library
    for stand_in in (
        namespace.confine,
        namespace.reveal_persistenced,
        namespace.persistenced_hidden,
    ):
        setattr(isolation, stand_in.__name__, stand_in)
