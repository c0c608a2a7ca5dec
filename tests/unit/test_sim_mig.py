"""The simulator refuses what NVIDIA's MIG guide and NVML's reference say that hardware refuses."""

import pytest

from plugin.sim.boards import A100, P4
from plugin.sim.hardware import Failure
from plugin.sim.node import SimNode, h100s
from tests.support.dividing import hardware, layout


@pytest.fixture
def node(tmp_path):
    gpus = h100s(3)
    gpus[0].mig_enabled, gpus[1].board, gpus[2].board = True, A100, P4
    return SimNode.build(tmp_path, gpus)


@pytest.mark.parametrize(
    ("position", "act", "error"),
    [
        (0, lambda mig: mig.create("2g.20gb", 0), "INSUFFICIENT_RESOURCES"),
        (0, lambda mig: mig.create("1g.10gb+me", 5), "INSUFFICIENT_RESOURCES"),
        (0, lambda mig: mig.create("2g.20gb", 3), "INVALID_ARGUMENT"),
        (0, lambda mig: mig.create("1g.5gb", 3), "INVALID_ARGUMENT"),
        (0, lambda mig: mig.create_compute_instance(1), "INSUFFICIENT_RESOURCES"),
        (0, lambda mig: mig.destroy_gpu_instance(1), "IN_USE"),
        (0, lambda mig: mig.destroy(2), "NOT_FOUND"),
        (0, lambda mig: mig.set_mode(False), "IN_USE"),
        (1, lambda mig: mig.create("1g.5gb", 0), "NOT_SUPPORTED"),
        (2, lambda mig: mig.set_mode(True), "NOT_SUPPORTED"),
    ],
)
def test_what_hardware_refuses_is_refused_and_changes_nothing(node, position, act, error):
    node.mig(node.addresses[0]).create("1g.10gb+me", 1)
    before = node.hardware.read()
    with pytest.raises(Failure, match=error):
        act(node.mig(node.addresses[position]))
    assert node.hardware.read() == before


def test_amperes_mode_needs_a_reset_and_outlives_a_reboot_as_hoppers_does_not(node):
    ampere = node.mig(node.addresses[1])
    assert not ampere.set_mode(True)
    assert not hardware(node, 1).mig_enabled
    node.kernel.reset(node.addresses[1])
    ampere.create("7g.40gb", 0)
    node.reboot()
    assert (layout(node, 0), layout(node, 1)) == (None, {})
