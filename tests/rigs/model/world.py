"""A node with a GPU in every role, and each kind of claim that can be made on it."""

from typing import NamedTuple

from plugin.model.claim_ref import ClaimRef
from plugin.sim.node import SimNode, h100s
from plugin.sim.sandbox import Sandbox, opaque
from tests.support.dividing import roles, sliced

ON_DEMAND, DIVIDED, SHARED, BYSTANDER, PREBOUND = GPUS = range(5)
LONG = 3


class Kind(NamedTuple):
    gpu: int
    device: str
    vm: bool = False
    sliced: bool = False
    shared: bool = False
    profile: str = ""
    span: range = range(8)
    """The memory slices that it takes."""

    @property
    def switches(self) -> bool:
        return self.vm and "vfio" not in self.device

    def collides_with(self, other: "Kind") -> bool:
        agree = self.shared and other.shared and self.sliced == other.sliced
        return self.gpu == other.gpu and bool(set(self.span) & set(other.span)) and not agree


KINDS = {
    "whole": Kind(ON_DEMAND, "gpu-0"),
    "on-demand": Kind(ON_DEMAND, "gpu-0", vm=True),
    "sliced": Kind(ON_DEMAND, "gpu-0", sliced=True),
    "handed-over": Kind(ON_DEMAND, "gpu-vfio-0", vm=True),
    "undivided": Kind(DIVIDED, "gpu-1"),
    "mig-1g": Kind(DIVIDED, "gpu-1-mig-1g10gb-19-0", profile="1g.10gb", span=range(1)),
    "mig-2g": Kind(DIVIDED, "gpu-1-mig-2g20gb-14-0", profile="2g.20gb", span=range(2)),
    "mig-3g": Kind(DIVIDED, "gpu-1-mig-3g40gb-9-4", profile="3g.40gb", span=range(4, 8)),
    "share": Kind(SHARED, "gpu-2", shared=True),
    "sliced-share": Kind(SHARED, "gpu-2", shared=True, sliced=True),
    "bystander": Kind(BYSTANDER, "gpu-3"),
    "pre-bound": Kind(PREBOUND, "gpu-vfio-4", vm=True),
    "taken-back": Kind(PREBOUND, "gpu-4"),
}


def build_node(root) -> tuple[SimNode, str]:
    """The node, and the flag that gives its GPUs their roles."""
    node = SimNode.build(root, h100s(len(GPUS), prebound=[PREBOUND]))
    return node, roles(
        node,
        {"select": node.addresses[ON_DEMAND], "passthrough": "on-demand"},
        {"select": node.addresses[DIVIDED], "mig": "dynamic"},
        {"select": node.addresses[SHARED], "shares": 8},
    )


def allocate(sandbox: Sandbox, name: str, kind: Kind) -> ClaimRef:
    config = [opaque("VfioDeviceConfig", "gpu")] if kind.switches else []
    config += sliced("Long") if kind.sliced else []
    return sandbox.allocate(name, kind.device, config=config, shared=kind.shared)
