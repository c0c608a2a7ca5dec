"""Health in device-plugin mode."""

import signal

from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, launch, uuids, wait_for_offer, wait_for_readyz
from tests.support.health import alter, is_open, nvml_calls, persistent, wait_for_probes

MIG = "nvidia.com/mig-3g.40gb"
SLICED = """\
version: v1
flags: {migStrategy: mixed}
sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}
"""


def test_case_24_pods_get_the_other_gpus_and_a_start_waits_for_no_hung_one(build):
    node, sandbox = build(h100s(4))
    manager, ids, lost = sandbox.device_manager, uuids(node), node.addresses[1]
    others = [ids[0], *ids[2:]]
    launch(sandbox)
    wait_for_offer(sandbox, {GPU: ids})
    manager.allocate("victim", GPU, ids[1])

    node.kernel.log_xid(lost, 79)
    wait_for_offer(sandbox, {GPU: others})
    assert manager.devices[GPU][ids[1]].health == "Unhealthy"
    pair = manager.prefer(GPU, 2)
    assert len(set(pair) & set(others)) == 2
    manager.allocate("pair", GPU, *pair)

    sandbox.stop()
    wait_for_offer(sandbox, {})
    alter(node, lost, faults={"*": "hang"})
    probes = launch(sandbox, "--nvml-timeout=600", FAIL_ON_INIT_ERROR="true")
    wait_for_offer(sandbox, {GPU: others})
    wait_for_readyz(sandbox, probes, 200)
    del manager.pods["victim"]
    manager.allocate("last", GPU, *manager.prefer(GPU, 1))
    assert sorted(name for _, held in manager.pods.values() for name in held) == sorted(others)


def test_case_25_replicas_and_instances_go_with_their_gpu_until_it_is_reset(build):
    node, sandbox = build(persistent(h100s(3)))
    manager, (a, b, divided) = sandbox.device_manager, node.addresses
    replicas = [f"{uuid}::{n}" for uuid in uuids(node)[:2] for n in range(2)]
    node.mig(divided).set_mode(True)
    node.mig(divided).create("3g.40gb", 0)
    config = f"--config-file={node.put('config.yaml', SLICED)}"
    launch(sandbox, config)
    instances = sandbox.wait_for(lambda: manager.healthy().get(MIG), "the instance")
    wait_for_offer(sandbox, {GPU: replicas, MIG: instances})

    manager.allocate("job", GPU, replicas[0])
    sandbox.wait_for(lambda: nvml_calls(node, "watch", a), "a watcher")
    assert not is_open(node, b)
    node.kernel.log_xid(a, 94)
    node.kernel.log_xid(b, 109)
    wait_for_offer(sandbox, {GPU: replicas[:2], MIG: instances})
    del manager.pods["job"]
    sandbox.wait_for(lambda: not is_open(node, a), "the idle GPU to be closed")

    sandbox.stop(signal.SIGKILL)
    wait_for_offer(sandbox, {})
    probes = launch(sandbox, config, DP_DISABLE_HEALTHCHECKS="48", DP_ENABLE_HEALTHCHECKS="31")
    wait_for_probes(node, sandbox, b)
    wait_for_offer(sandbox, {GPU: replicas[:2], MIG: instances})
    assert "XID 109" in sandbox.log
    assert probes.metric("gpu_dra_gpu_healthy", address=b) == 0

    node.kernel.log_xid(a, 48)
    node.kernel.log_xid(divided, 31)
    node.kernel.reset(b)
    wait_for_offer(sandbox, {GPU: replicas, MIG: []})


def test_a_grant_that_the_kubelet_never_confirms_does_not_keep_its_gpu_open(build):
    node, sandbox = build(h100s(1))
    [address] = node.addresses
    launch(sandbox, POD_RESOURCES_SOCKET=str(node.root / "nowhere.sock"))
    wait_for_offer(sandbox, {GPU: uuids(node)})
    sandbox.device_manager.allocate("job", GPU, *uuids(node))
    sandbox.wait_for(lambda: nvml_calls(node, "watch", address), "a watcher")
    sandbox.wait_for(lambda: not is_open(node, address), "the GPU to be closed")
