"""An undo that cannot even begin in time withdraws its GPU, like one that fails."""

from concurrent.futures import ThreadPoolExecutor

from plugin.sim.node import h100s
from tests.support.dividing import DYNAMIC, ONE_G, THREE_G, layout, wait_for_device
from tests.support.health import alter, nvml_calls


def test_a_gpu_is_withdrawn_while_its_undo_waits_behind_a_call_that_hangs(build):
    gpus = h100s(1)
    gpus[0].mig_enabled = True
    node, sandbox = build(gpus)
    [address] = node.addresses
    sandbox.start(f"{DYNAMIC},NVMLDeviceHealthCheck=false")
    sandbox.prepare(ending := sandbox.allocate("ending", ONE_G))

    alter(node, address, faults={"*": "hang"})
    opened = nvml_calls(node, "open", address)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(sandbox.kubelet.prepare, sandbox.allocate("stuck", THREE_G))
        sandbox.wait_for(lambda: nvml_calls(node, "open", address) > opened, "a stuck call")
        sandbox.unprepare(ending, timeout=8)
        sandbox.wait_for_devices()
        assert not stuck.done()
        alter(node, address, faults={})
    wait_for_device(sandbox, ONE_G)
    assert 0 not in layout(node)
