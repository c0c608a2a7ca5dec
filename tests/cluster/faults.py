"""Recovery of a simulated GPU."""

from plugin.sim.node import SimNode
from tests.support.waiting import wait_for


def reset(node: SimNode, address: str) -> None:
    """The plugin knows a reset by a counter that has restarted, so it must have read that first."""
    wait_for(lambda: f"checkup {address}" in node.hardware.logged("nvml"), "the first probe")
    node.kernel.reset(address)
