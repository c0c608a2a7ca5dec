"""A file that never answers, as on a stalled mount. A FIFO stands in for that."""

import json
import os

from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, launch, uuids, wait_for_offer, wait_for_readyz
from tests.support.dividing import hardware, sliced
from tests.support.probes import Probes


def stall(path):
    os.mkfifo(fifo := path.with_name("fifo"))
    fifo.replace(path)


def mend(path, text):
    (new := path.with_name("new")).write_text(text)
    new.replace(path)


def test_b4_claims_go_on_while_the_node_configuration_is_stuck_and_the_status_says_so(build):
    node, sandbox = build(h100s(2))
    path = node.put("/etc/roles.yaml", "gpus: []")
    sandbox.start(f"--node-config={path}", *(probes := Probes()).flags)
    sandbox.wait_for_condition("Ready")
    stall(path)
    assert f"reading {path} has taken over" in sandbox.wait_for_condition("Stalled")["message"]
    assert (probes.get("/readyz")[0], probes.is_alive()) == (503, True)
    findings = json.loads(sandbox.run("doctor", "-o", "json").stdout)["findings"]
    assert [f["status"] for f in findings if str(path) in f["message"]] == ["fail"]

    claim = sandbox.allocate("job", "gpu-0", config=sliced("Long"))
    assert "/dev/nvidia0" in sandbox.prepare(claim).nodes
    sandbox.unprepare(claim)
    assert hardware(node).time_slice == 0

    mend(path, f"gpus: [{{select: '{node.addresses[1]}', exclude: true}}]")
    sandbox.wait_for_devices("gpu-0")
    sandbox.wait_for_condition("Ready")


def test_b4_the_device_plugins_file_may_be_stuck_from_the_start(build):
    node, sandbox = build(h100s(1))
    stall(path := node.put("/etc/plugin.yaml", ""))
    probes = launch(sandbox, f"--config-file={path}", FAIL_ON_INIT_ERROR="false")
    wait_for_readyz(sandbox, probes, 503, f"Stalled: reading {path}")
    mend(path, "version: v1")
    wait_for_offer(sandbox, {GPU: uuids(node)})
    wait_for_readyz(sandbox, probes, 200)


def test_b4_a_stalled_scan_is_named_and_makes_the_devices_unhealthy_until_it_ends(build):
    node, sandbox = build(h100s(1))
    probes = launch(sandbox)
    wait_for_offer(sandbox, {GPU: uuids(node)})
    path = node.kernel.sys / "module/nvidia/version"
    version = path.read_text()
    stall(path)
    wait_for_readyz(sandbox, probes, 503, "Stalled: the scan of")
    wait_for_offer(sandbox, {GPU: []})
    answer = json.loads(sandbox.run("devices", "-o", "json").stdout)
    assert (answer["live"], answer["gpus"][0]["reason"]) == (True, "ScanStalled")

    with open(path, "w") as fifo:
        mend(path, version)
        fifo.write(version)
    wait_for_offer(sandbox, {GPU: uuids(node)})
    wait_for_readyz(sandbox, probes, 200)
