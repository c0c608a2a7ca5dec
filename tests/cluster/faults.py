"""Recovery of a simulated GPU."""

from plugin.sim.node import SimNode
from tests.support.health import alter, nvml_calls
from tests.support.waiting import wait_for


def reset(node: SimNode, address: str) -> None:
    """The plugin knows a reset by a counter that has restarted, so it must have read that first."""
    alter(node, address, persistence="kernel")  # Or that counter would not be trusted.
    wanted = nvml_calls(node, "checkup", address) + 2
    wait_for(lambda: nvml_calls(node, "checkup", address) >= wanted, "a probe", timeout=120)
    node.kernel.reset(address)
