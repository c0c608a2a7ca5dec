"""Staying registered through restarts of the kubelet, and giving way to other plugins."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from plugin.host.driver import stamp
from plugin.kubelet.server import SocketServer
from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from tests.support.device_plugin import (
    GPU,
    RIVALS_OFFER,
    VFIO,
    Rival,
    launch,
    uuids,
    wait_for_offer,
    wait_for_readyz,
)
from tests.support.health import remove_device_file


def test_case_32_it_registers_again_after_a_kubelet_restart(build):
    node, sandbox = build()
    manager, ids = sandbox.device_manager, uuids(node)
    offer, ours = {GPU: ids[:2], VFIO: node.addresses[2:]}, manager.folder / "nvidia-gpu.sock"
    probes = launch(sandbox, "--rescan-interval=3600")
    wait_for_offer(sandbox, offer)
    manager.start()
    wait_for_offer(sandbox, offer)

    manager.stop()
    with socket.socket(socket.AF_UNIX) as left_by_a_crash:
        left_by_a_crash.bind(str(manager.server.path))
    wait_for_readyz(sandbox, probes, 503, f"nothing listens on {manager.server.path}")

    refuser = SocketServer(manager.server.path, [], threads=1)
    refuser.start()
    wait_for_readyz(sandbox, probes, 503, f"cannot serve {GPU}: the kubelet did not register us")
    before = stamp(str(ours))
    time.sleep(1.5)  # Over the longest pause between attempts.
    assert before
    assert stamp(str(ours)) == before
    refuser.stop(0)

    manager.start()
    wait_for_offer(sandbox, offer)
    wait_for_readyz(sandbox, probes, 200)

    registrations = sandbox.log.count(f"registered {GPU}")
    ours.unlink()
    sandbox.wait_for(lambda: sandbox.log.count(f"registered {GPU}") > registrations, "a new socket")
    wait_for_offer(sandbox, offer)
    assert manager.allocate("job", GPU, ids[1]).envs == {"NVIDIA_VISIBLE_DEVICES": ids[1]}
    assert "RivalPlugin" not in sandbox.log

    assert sandbox.stop() == 0
    assert list(manager.folder.iterdir()) == [manager.server.path]


@pytest.mark.parametrize("name", ["nvidia-gpu.sock", "other.sock"])
def test_a_rival_is_waited_for_and_outlasted(build, name):
    node, sandbox = build(h100s(1))
    manager, offer = sandbox.device_manager, {GPU: uuids(node)}
    spec = node.put("cdi/k8s.device-plugin.nvidia.com-gpu.json", "the rival's")
    manager.start()
    with Rival(manager, name) as rival:
        wait_for_offer(sandbox, RIVALS_OFFER)
        probes = launch(sandbox, "--device-list-strategy=cdi-cri")
        wait_for_readyz(sandbox, probes, 503, f"RivalPlugin: cannot serve {GPU}")
        assert rival.server.is_reachable
        assert manager.healthy() == RIVALS_OFFER
        assert spec.read_text() == "the rival's"
    wait_for_offer(sandbox, offer)
    wait_for_readyz(sandbox, probes, 200)

    with Rival(manager, name) as latecomer:
        wait_for_offer(sandbox, RIVALS_OFFER)
        if name == "nvidia-gpu.sock":  # On another socket, nothing tells of it.
            wait_for_readyz(sandbox, probes, 503, "RivalPlugin")
            node.rebind(node.addresses[0], None)
            wait_for_readyz(sandbox, probes, 503, "GpuUnavailable")
            assert latecomer.server.is_reachable
            assert manager.healthy() == RIVALS_OFFER
            node.rebind(node.addresses[0], "nvidia")
    wait_for_offer(sandbox, offer)
    assert manager.prefer(GPU, 1) == offer[GPU]


def test_sigterm_lets_an_allocation_finish(build):
    """The kubelet never repeats an Allocate: its pod fails for good."""
    node, sandbox = build(h100s(1))
    manager, [uuid] = sandbox.device_manager, uuids(node)
    launch(sandbox)
    wait_for_offer(sandbox, {GPU: [uuid]})
    remove_device_file(node, "nvidia0")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(manager.allocate, "job", GPU, uuid)
        time.sleep(0.5)  # Nothing shows that the call has arrived. It waits for the file.
        sandbox.process.send_signal(signal.SIGTERM)
        with pytest.raises(PluginError, match="nvidia0 does not exist"):
            answer.result()
    assert sandbox.process.wait(60) == 0
