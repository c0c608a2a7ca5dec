"""Dynamic MIG, shares and health where the API server drops counters, shares and taints."""

import json
import time

from plugin.sim.node import SimNode, h100s
from tests.cluster.daemon import running
from tests.cluster.faults import reset
from tests.support.waiting import wait_for


def test_the_offer_falls_back_and_a_faulty_gpu_leaves_the_slice(kube, tmp_path):
    node = SimNode.build(tmp_path, h100s(3))
    _, divided, shared = node.addresses
    node.mig(divided).set_mode(True)
    node.mig(divided).create("3g.40gb", 0)
    roles = [{"select": "*", "mig": "dynamic"}, {"select": shared, "shares": 2}]
    config = node.put("roles.json", json.dumps({"gpus": roles}))
    healthy = {"gpu-0", "gpu-1-mig-3g40gb-9-0"}

    def wait_offered(names):
        def offered():
            return {d["name"] for item in kube.slices() for d in item["spec"].get("devices", [])}

        wait_for(lambda: offered() == names, f"exactly the devices {names}")

    with running(
        "gpu-dra", "serve", "--node-config", config, environment=node.environment
    ) as daemon:
        wait_offered(healthy | {"gpu-2"})
        daemon.wait_for_log("DRAPartitionableDevices")
        daemon.wait_for_log("DRAConsumableCapacity")

        node.kernel.log_xid(shared, 48)
        wait_offered(healthy)
        reset(node, shared)
        wait_offered(healthy | {"gpu-2"})

        before = kube.slices()
        time.sleep(3)  # Longer than a rescan.
        assert kube.slices() == before
        assert "changed ResourceSlice" not in daemon.log
