"""The functions of libnvidia-ml, at the level of its C interface, over the simulated hardware."""

from plugin.sim.nvml import device, health, mig
from plugin.sim.nvml.abi import FUNCTIONS, Library, dispatch

__all__ = ["FUNCTIONS", "Library", "device", "dispatch", "health", "mig"]
